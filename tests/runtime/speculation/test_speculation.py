import json
import os
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import infc
import support
from infc.runtime.cache.pool import PagePool
from infc.runtime.scheduling.cost_model import BatchShape, CostModel
from infc.runtime.scheduling.scheduler import DecodeBatch
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence
from infc.runtime.speculation import corpus
from infc.runtime.speculation.draft_model_proposer import DraftModelProposer
from infc.runtime.speculation.ngram_index import ORDERS, NgramIndex, hashes
from infc.runtime.speculation.ngram_proposer import NgramProposer
from infc.runtime.speculation.policy import SpeculationPolicy


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=40), min_size=1, max_size=6))
def test_the_index_finds_only_true_matches_however_the_text_grew(pieces):
    grown = NgramIndex(array("i"))
    for piece in pieces:
        grown.text.extend(piece)
        grown.update()
    text, tail = grown.text, grown.text[-8:]
    if found := grown.find(tail, hashes(tail), 0):
        length, place = found
        assert length in ORDERS and place < len(text) and text[place - length : place] == text[-length:]


def test_the_index_finds_nearly_every_place_of_a_long_text():
    text = array("i", support.sequences(20_000)[0])
    index = NgramIndex(text[:10_000])
    index.update()
    for token in text[10_000:]:
        index.text.append(token)
        index.update()
    found = [index.find(tail := text[place - 8 : place], hashes(tail), 0) for place in range(8, 20_000)]
    assert sum(bool(match) and match[1] == place for place, match in enumerate(found, 8)) > 0.8 * 20_000


UNLIKE_ITSELF = {"prompt": "Q", "max_tokens": 60, "temperature": 3, "seed": 4, "ignore_eos": True}


def test_earlier_answers_draft_for_their_own_tenant_only(cpu_artifact):
    with infc.Engine(cpu_artifact, speculate="ngram") as engine:
        first, again, other = (engine.generate(tenant=name, **UNLIKE_ITSELF).usage for name in "aab")
    assert first.accepted_tokens == other.accepted_tokens == 0 and again.accepted_tokens > 45


def test_a_corpus_drafts_is_indexed_once_and_again_when_it_changes(cpu_artifact, tmp_path, monkeypatch):
    fields = UNLIKE_ITSELF | {"logit_bias": dict.fromkeys(range(32, 90), 100)}
    monkeypatch.setenv("INFC_CACHE", str(tmp_path / "cache"))
    with infc.Engine(cpu_artifact, speculate="ngram") as engine:
        plain = engine.generate(**fields)
    for name, data in {
        "src/deep/answer.txt": b"\xef\xbb\xbf" + plain.text.encode(),
        "src/picture.png": b"\x89PNG\0\0",
        "src/latin.txt": b"caf\xe9",
        "src/.git/answer": plain.text.encode(),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)

    def accepted():
        with infc.Engine(cpu_artifact, speculate="ngram", ngram_corpus=tmp_path / "src") as engine:
            answer = engine.generate(**fields)
        assert answer.token_ids == plain.token_ids
        return answer.usage.accepted_tokens

    assert plain.usage.accepted_tokens < 5 < 40 < (first := accepted())
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_tokenize", lambda *arguments: pytest.fail("it was indexed again"))
        assert accepted() == first
    [stored] = (tmp_path / "cache/ngrams-v1").iterdir()
    os.truncate(stored, 300)
    assert accepted() == first
    (tmp_path / "src/deep/answer.txt").write_text("something else")
    assert accepted() == plain.usage.accepted_tokens


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "no UTF-8 text"), ("hello".encode("utf-16"), "Save it as UTF-8"), (None, "over 64.0 MB")],
)
def test_a_corpus_that_cannot_serve_is_refused(cpu_artifact, tmp_path, data, message):
    (file := tmp_path / "corpus.txt").write_bytes(data or b"")
    if data is None:
        os.truncate(file, corpus.MAX_BYTES + 1)
    with pytest.raises(infc.InfcError, match=message):
        infc.Engine(cpu_artifact, ngram_corpus=file)


CARD, PROCESSOR = (0.01, 0.1, 1e-7, 64), (0.06, 0.1, 1e-7, 8)
TEXT = list(range(100, 400))


def drafts_over(device, prompts, continuation, draft_seconds=None, draft_is_right=True, steps=12):
    """The last step's drafts, for streams that all go on with the same tokens."""
    costs, proposers = CostModel(*device), [NgramProposer(None)]
    if draft_seconds:
        program = SimpleNamespace(model=SimpleNamespace(max_context=4096), borrowed=())
        executor, own = (
            SimpleNamespace(program=program, step_tokens=512),
            CostModel(draft_seconds, *device[1:]),
        )
        proposers.append(DraftModelProposer(executor, own, costs, PagePool(1), support.VOCABULARY))
    policy = SpeculationPolicy(proposers, costs)
    sequences = [Sequence(array("i", prompt), 2000) for prompt in prompts]
    for token in continuation[:steps]:
        shape = BatchShape(len(prompts), len(prompts), 300 * len(prompts))
        drafts = policy.propose(DecodeBatch(sequences, shape, 200))
        for sequence in sequences:
            if draft := drafts.get(sequence):
                sequence.num_draft_computed = draft.prefill_end
                if draft.tokens:
                    policy.observe(
                        ScheduledChunk(sequence, 0, 0, True, draft), len(draft.tokens) * draft_is_right
                    )
            sequence.tokens.append(token)
            sequence.num_draft_computed = min(sequence.num_draft_computed, len(sequence.tokens))
    return [drafts.get(sequence) for sequence in sequences]


def test_auto_drafts_far_where_rows_are_cheap_and_not_at_all_where_they_are_dear():
    [alone], crowd, on_card = (
        drafts_over(*case, TEXT, steps=40)
        for case in ((PROCESSOR, [TEXT]), (PROCESSOR, [TEXT] * 32), (CARD, [TEXT] * 16))
    )
    assert len(alone.tokens) >= 5 and alone.tokens == TEXT[39:][: len(alone.tokens)]
    assert not any(crowd) and all(on_card)


def test_auto_gives_up_on_matches_that_keep_failing():
    # Each pair of tokens has been seen before, and never with the token that now follows.
    prompt = [token for first in TEXT[:60] for token in (first, first + 1, 8)]
    assert drafts_over(PROCESSOR, [prompt + TEXT[1:3]], TEXT[3:], steps=1) != [None]
    assert drafts_over(PROCESSOR, [prompt + TEXT[1:3]], TEXT[3:], steps=40) == [None]


def test_auto_picks_the_source_for_each_stream():
    copying, fresh = drafts_over(CARD, [TEXT, [1, 2, 3]], TEXT, draft_seconds=0.001, steps=40)
    assert copying.tokens and not copying.prefill_end and fresh.prefill_end and len(fresh.tokens) >= 3
    assert drafts_over(CARD, [[1, 2, 3]], TEXT, draft_seconds=0.001, draft_is_right=False, steps=200) == [
        None
    ]
    assert drafts_over(CARD, [[1, 2, 3]], TEXT, draft_seconds=0.009) == [None]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(300, 280), (280, 300)])
def test_a_draft_whose_vocabulary_is_padded_otherwise_changes_nothing(tmp_path, sizes):
    for name, size in zip(("model", "draft"), sizes, strict=True):
        support.random_model("llama", support.GROUPED | {"vocab_size": size}).save_pretrained(tmp_path / name)
    artifact = support.compile_for_here(tmp_path / "model", "cpu", tmp_path / "out", draft=tmp_path / "draft")
    last = sizes[0] - 1
    fields = {"prompt": [last] * 5, "max_tokens": 60, "temperature": 2, "seed": 0, "logit_bias": {last: 3}}
    with (
        infc.Engine(artifact, speculate="off") as plain,
        infc.Engine(artifact, speculate="draft") as drafting,
    ):
        answer = drafting.generate(**fields)
        assert answer.usage.drafted_tokens and answer.token_ids == plain.generate(**fields).token_ids


def test_a_draft_with_another_tokenizer_is_refused(checkpoint, copy_of, tmp_path):
    file = copy_of(checkpoint("llama")) / "tokenizer.json"
    tokenizer = json.loads(file.read_text("utf-8"))
    tokenizer["model"]["vocab"] = {text: 255 - token for text, token in tokenizer["model"]["vocab"].items()}
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(infc.InfcError, match="another tokenizer"):
        infc.compile(checkpoint("llama"), "cpu", tmp_path / "out", draft=file.parent)

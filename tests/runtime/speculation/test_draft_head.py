"""`--draft builtin`, against transformers' own multi-token-prediction module."""

import pytest
import torch

import infc
import support
from draft_heads import HEADS
from draft_records import drafts_of
from harness.small_models import small_config
from infc.artifact.reader import Artifact
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from support import MIXED, alone, answers, together, total


def reference_drafts(model, head, known, count):
    """Each token is read with the hidden state before it, and each draft token with the head's own."""
    tokens = torch.tensor([known])
    with torch.no_grad():
        hidden = model.model(tokens[:, :-1]).last_hidden_state
        for _ in range(count):
            positions = torch.arange(1, tokens.shape[1])[None]
            own = head.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:])[:, -1:]
            hidden, tokens = (
                torch.cat([hidden, own], 1),
                torch.cat([tokens, model.lm_head(own).argmax(-1)], 1),
            )
    return tokens[0, len(known) :].tolist()


def test_the_drafts_are_those_of_transformers_cold_and_from_the_disk(hybrid_artifact, monkeypatch, tmp_path):
    model = support.random_model(*support.LONG_HYBRID)
    head, [prompt] = support.save_with_draft_head(model, tmp_path / "model"), support.sequences(27)
    for restarted in False, True:
        with infc.Engine(hybrid_artifact, speculate="draft", disk_cache=tmp_path / "disk") as engine:
            seen = drafts_of(engine, monkeypatch, prompt.tolist(), 10)
            assert engine.statistics().cached_tokens == 16 * restarted
        assert len({token for _, drafts in seen for token in drafts}) > 12
        assert [drafts for _, drafts in seen] == [
            reference_drafts(model, head, known, len(drafts)) for known, drafts in seen
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [name if name in ("deepseek_v3", "qwen4_text") else support.exhaustive(name) for name in HEADS],
)
def test_other_families_heads_give_their_references_drafts(family, monkeypatch, tmp_path):
    reference, [prompt] = HEADS[family](family, tmp_path / "model"), support.sequences(27)
    artifact = support.compile_for_here(tmp_path / "model", "cpu", tmp_path / "out", draft="builtin")
    with infc.Engine(artifact, speculate="draft") as engine:
        seen = drafts_of(engine, monkeypatch, prompt.tolist(), 6)
    assert len({token for _, drafts in seen for token in drafts}) > 6
    assert [drafts for _, drafts in seen] == [reference.drafts(known, len(drafts)) for known, drafts in seen]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "card"), [("deepseek_v4", "rtx4090"), ("glm5_next", "rtx5090")])
def test_a_head_with_one_vector_as_key_and_value_on_a_card(family, card, monkeypatch, tmp_path):
    reference, [prompt] = HEADS[family](family, tmp_path / "model"), support.sequences(27)
    artifact = support.compile_for_here(
        tmp_path / "model", card, tmp_path / "out", draft="builtin", candidates=1
    )
    driver = SimulatedDriver.for_artifact(Artifact(artifact))
    with infc.Engine(artifact, speculate="draft", driver=driver, max_batch=1) as engine:
        seen = drafts_of(engine, monkeypatch, prompt.tolist(), 4)
    assert seen and all(drafts == reference.drafts(known, len(drafts)) for known, drafts in seen)


@pytest.mark.parametrize("family", ["kimi_linear", "nemotron_h"])
def test_a_config_that_declares_no_head_is_refused(tmp_path, family):
    small_config(family).save_pretrained(tmp_path)
    with pytest.raises(infc.InfcError, match="no multi-token-prediction layer that infc knows"):
        support.read_source(tmp_path, with_weights=False, draft_head=True)


def test_its_drafts_are_accepted_and_change_no_answer(hybrid_artifact):
    expected = answers(alone(hybrid_artifact, MIXED))
    with infc.Engine(hybrid_artifact, speculate="draft") as engine:
        for _ in range(2):
            assert answers(completions := together(engine, MIXED)) == expected
            assert total(completions, "accepted_tokens") > 10


def test_it_runs_beside_the_last_stage_and_shares_its_head(hybrid_artifact):
    executor = load_executor(Artifact(hybrid_artifact), max_batch=1, with_draft=True)
    last, [draft] = executor.stages[-1], executor.draft.stages
    assert draft.device is last.device
    assert all(
        draft.addresses[name] == last.addresses[name] for name in ("weight:lm_head.weight", "cache:hidden")
    )
    executor.close()


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_model_with_no_such_layer_is_refused(checkpoint, tmp_path, family):
    with pytest.raises(infc.InfcError, match="no multi-token-prediction layer"):
        infc.compile(checkpoint(family), "cpu", tmp_path / "out", draft="builtin")


def test_a_hybrid_is_refused_as_a_draft_model(checkpoint, tmp_path):
    with pytest.raises(infc.InfcError, match="recurrent layers"):
        infc.compile(checkpoint("llama"), "cpu", tmp_path / "out", draft=checkpoint("qwen3_5"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_on_two_different_cards_with_linked_weights(monkeypatch, tmp_path):
    model = support.random_model(*support.FAMILIES["qwen3_5"])
    head, [prompt] = support.save_with_draft_head(model, tmp_path / "model"), support.sequences(14)
    options = {"draft": "builtin", "weights": "link", "candidates": 1}
    artifact = support.compile_for_here(tmp_path / "model", "rtx3090,rtx5090", tmp_path / "out", **options)
    driver = SimulatedDriver.for_artifact(Artifact(artifact))
    with infc.Engine(
        artifact, speculate="draft", driver=driver, max_batch=1, weights_from=tmp_path / "model"
    ) as engine:
        seen = drafts_of(engine, monkeypatch, prompt.tolist(), 6)
    assert len(seen) >= 3
    assert [drafts for _, drafts in seen] == [
        reference_drafts(model, head, known, len(drafts)) for known, drafts in seen
    ]

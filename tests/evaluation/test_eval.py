import json
import math
from pydoc_data.topics import topics
from unittest.mock import Mock

import numpy as np
import pytest
import tokenizers
from click.testing import CliRunner

import infc
import support
from infc.artifact.reader import Artifact
from infc.cli import infc as command_line
from infc.evaluation import text as text_module
from infc.evaluation.metrics import measure
from infc.evaluation.text import read_chunks, tokenizer_of
from infc.tokenizer.codec import same_tokens

PROSE = "\n".join(topics.values())[:1500] + " naïve <end> 東京."


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(PROSE + "\n", "utf-8")
    return path


def run_eval(*arguments):
    result = CliRunner().invoke(command_line, ["eval", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def expected_logprobs(folder, context):
    """From transformers: the log-probabilities at the scored positions, and the tokens that came."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROSE, split_special_tokens=True).input_ids
    chunks = torch.tensor(tokens[: len(tokens) // context * context]).view(-1, context)
    chunks[:, 0] = support.BEGIN
    with torch.no_grad():
        logits = model(chunks).logits[:, context // 2 : -1].flatten(0, 1).double()
    return logits.log_softmax(-1), chunks[:, context // 2 + 1 :].flatten()


def test_the_figures_are_those_of_torch(cpu_artifact, staged_artifact, checkpoint, deep_checkpoint, text):
    from torch.nn import functional

    ours, targets = expected_logprobs(checkpoint("llama"), 51)
    theirs, _ = expected_logprobs(deep_checkpoint, 51)
    losses = functional.nll_loss(ours, targets, reduction="none")
    divergences = functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
    figures = infc.evaluate(cpu_artifact, text, reference=staged_artifact, context=51)
    assert figures.scored_tokens == len(targets) == 25 * figures.chunks
    for actual, expected in (
        (figures.perplexity, losses.mean().exp()),
        (figures.perplexity_error, losses.mean().exp() * losses.std() / math.sqrt(len(losses))),
        (figures.reference_perplexity, functional.nll_loss(theirs, targets).exp()),
        (figures.perplexity_ratio, figures.perplexity / figures.reference_perplexity),
        (figures.kl, divergences.mean()),
        (figures.kl_p99, divergences.quantile(0.99)),
        (figures.kl_max, divergences.max()),
    ):
        assert actual == pytest.approx(float(expected), rel=2e-3)
    assert figures.top1 == pytest.approx(
        float((ours.argmax(-1) == theirs.argmax(-1)).double().mean()), abs=0.002
    )


def test_a_chunk_may_be_longer_than_a_step_can_sample(staged_artifact, deep_checkpoint, text):
    from torch.nn import functional

    expected = functional.nll_loss(*expected_logprobs(deep_checkpoint, 700)).exp().item()
    assert infc.evaluate(staged_artifact, text, context=700).perplexity == pytest.approx(expected, rel=1e-3)


def test_padding_is_left_out_of_the_comparison_and_nan_is_kept():
    chunks, row = np.zeros((1, 4), np.int32), np.log([0.5, 0.25, 0.25])
    figures = measure(chunks, [np.log([0.4, 0.4, 0.2])], [np.append(row, -1.0)])
    assert figures.perplexity == pytest.approx(2.5)
    assert figures.kl == pytest.approx(0.75 * math.log(1.25) + 0.25 * math.log(0.625))
    broken = measure(chunks, [row * np.nan], [row])
    assert math.isnan(broken.perplexity) and math.isnan(broken.kl)


@pytest.mark.parametrize("kind", [tokenizers.ByteLevelBPETokenizer, tokenizers.SentencePieceBPETokenizer])
def test_a_text_read_in_blocks_has_the_tokens_of_the_whole(kind, tmp_path, monkeypatch):
    trained = kind(**{"trim_offsets": True} if kind is tokenizers.ByteLevelBPETokenizer else {})
    trained.train_from_iterator([PROSE], 500, show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(trained.to_str())
    (path := tmp_path / "text").write_text(PROSE + "  \n", "utf-8")
    monkeypatch.setattr(text_module, "_MARGIN", 100)
    for block in 101, 128, 333, len(PROSE) + 2:
        monkeypatch.setattr(text_module, "_BLOCK", block)
        assert read_chunks(path, tokenizer, 1).ravel().tolist() == tokenizer.encode(PROSE + "  ").ids


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(cpu_artifact, text, tmp_path):
    (saved := tmp_path / "saved.txt").write_text(PROSE, "utf-8-sig", newline="\r\n")
    tokenizer = tokenizer_of(Artifact(cpu_artifact))
    np.testing.assert_array_equal(read_chunks(saved, tokenizer, 4), read_chunks(text, tokenizer, 4))


def test_tokenizers_may_differ_only_in_their_special_tokens(cpu_artifact, text, monkeypatch):
    ours, padded = (tokenizer_of(Artifact(cpu_artifact)) for _ in range(2))
    padded.add_special_tokens(["<pad>"])
    assert same_tokens(ours, padded)
    other = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    monkeypatch.setattr("infc.evaluation.scoring.tokenizer_of", Mock(side_effect=[ours, other]))
    with pytest.raises(infc.InfcError, match="has other tokens than"):
        infc.evaluate(cpu_artifact, text, reference=cpu_artifact)


def test_thresholds_set_the_exit_code(cpu_artifact, staged_artifact, text):
    common = cpu_artifact, "--text", text, "--chunks", 2, "--threads", 1
    code, out, _ = run_eval(*common, "--reference", cpu_artifact, "--max-kl", 0, "--min-top1", 1)
    assert code == 0 and "158 tokens, of 2 x 160" in out and "100.00%" in out
    limits = {"--max-perplexity": 2, "--max-perplexity-ratio": 0.1, "--max-kl": 0.1, "--max-kl-p99": 0.1}
    for flag, limit in (limits | {"--min-top1": 0.9}).items():
        code, out, err = run_eval(*common, "--reference", staged_artifact, flag, limit, "--json")
        [failure] = (report := json.loads(out))["failures"]
        assert code == 1 and not report["passed"] and f"{flag} is {limit}" in failure and failure in err


def test_logits_that_are_not_numbers_fail_with_no_threshold(cpu_artifact, text, monkeypatch):
    monkeypatch.setattr("infc.evaluation.metrics._log_softmax", lambda row: row * np.nan)
    code, out, _ = run_eval(cpu_artifact, "--text", text, "--chunks", 1, "--json")
    assert code == 1 and json.loads(out)["perplexity"] is None


def test_canaries_pass_or_fail_by_their_answers(cpu_artifact, tmp_path):
    letter = tokenizer_of(Artifact(cpu_artifact)).token_to_id("x")
    forced = {"logit_bias": {letter: 100}, "max_tokens": 3}
    lines = [
        {"prompt": "a", "equals": " xxx\n", "contains": "xx", "regex": "^x+$"},
        {"messages": [{"role": "user", "content": "a"}], "contains": ["x", "xxx"], "n": 2},
        {"id": "wrong", "prompt": [5], "equals": "xx", "contains": ["x", "y"], "regex": "z"},
    ]
    suite = tmp_path / "suite.jsonl"
    suite.write_text("\n\n".join(json.dumps(line | forced) for line in lines), "utf-8-sig", newline="\r\n")
    code, out, _ = run_eval(cpu_artifact, "--canaries", suite)
    assert code == 1 and "2 of 3 passed" in out
    assert (
        "line 5 ('wrong'): 'xxx', cut at its limit, lacks 'y' and is not 'xx' and does not match 'z'" in out
    )
    code, out, _ = run_eval(cpu_artifact, "--canaries", suite, "--min-canaries", 0.6, "--json")
    assert code == 0 and [each["passed"] for each in json.loads(out)["canaries"]] == [True, True, False]


@pytest.mark.parametrize(
    ("flags", "content", "phrase"),
    [
        ([], b"", "Give --text"),
        (["--text"], b"Too short.", "11 tokens, and a chunk takes 160. Give a longer text, or --context 11"),
        (["--text"], PROSE.encode("utf-16"), "not UTF-8"),
        (["--text"], "plain".encode("utf-16-le"), "not UTF-8"),
        (["--context", 161, "--text"], b"", "between 4 and 160"),
        (["--chunks", 0, "--text"], b"", "--chunks must be"),
        (["--threads", 0, "--text"], b"", "--threads must be"),
        (["--max-kl", 1, "--text"], b"", "--max-kl needs --reference"),
        (["--min-canaries", 90, "--canaries"], b"", "0<=x<=1"),
        (["--reference", "absent.infc", "--text"], b"", "absent.infc is not an artifact"),
        (["--canaries"], b"\n", "has no canaries"),
        (["--canaries"], b'\n{"prompt": "a"}', "Line 2 of"),
        (["--canaries"], b'{"prompt": "a", "contain": "b"}', "contain: Extra"),
        (["--canaries"], b'{"prompt": "a", "contains": ""}', "at least 1 character"),
        (["--canaries"], b'{"prompt": "a", "regex": "("}', "regular expression"),
        (["--canaries"], b'{"prompt": "a",', "Invalid JSON"),
        (["--canaries"], b'{"prompt": [999], "equals": "b"}', "no token 999"),
    ],
)
def test_a_mistake_exits_2(cpu_artifact, tmp_path, flags, content, phrase):
    (path := tmp_path / "input").write_bytes(content)
    code, out, err = run_eval(cpu_artifact, *flags, *[path] * bool(flags))
    assert code == 2 and phrase in err and not out

"""EAGLE-3, DFlash and DFlash2 against `speculators` and `dflash`, on the CPU and on simulated cards."""

from contextlib import closing
from functools import cache, partial

import numpy as np
import pytest

import gguf_writer
import infc
import support
from adapter_support import save_adapter
from draft_records import drafts_of
from drafters import MASK_TOKEN, SELECTOR, DFlash, Eagle3
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from support import MIXED, alone, answers, exhaustive, together, total

GREEDY = SamplingMetadata()
TARGETS = {
    "dense": ("llama", support.GROUPED | {"num_hidden_layers": 5}),
    "short": ("llama", support.GROUPED | {"num_hidden_layers": 3}),
    "hybrid": support.LONG_HYBRID,
    # Its layers are wide enough for two devices to share.
    "wide": (
        "llama",
        {"num_hidden_layers": 3, "head_dim": 32, "num_key_value_heads": 2, "intermediate_size": 128},
    ),
    "mixture": ("qwen3_moe", support.FAMILIES["qwen3_moe"][1] | {"num_hidden_layers": 3}),
    # Its head has a bias.
    "phi": ("phi", support.GROUPED | {"num_hidden_layers": 3}),
    "gemma": support.FAMILIES["gemma4_shared"],
}
TAPS = "eagle_aux_hidden_state_layer_ids"
SOME_TOKENS = [token for token in range(300) if token % 3 != 1 or token < 13]
WINDOW = {
    "use_sliding_window": True,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
}
OPEN_WINDOWS = WINDOW | {"layer_types": ["sliding_attention"] * 2, "is_causal": False}
SCALES = {"input_embedding_scale": 1.5, "output_multiplier": 0.8, "final_logit_softcapping": 4.0}
DRAFTERS = {
    "eagle3": partial(
        Eagle3, tokens=SOME_TOKENS, norm_before_fc=True, norm_before_residual=True, **{TAPS: [3, 0, 1]}
    ),
    "eagle3, original": partial(Eagle3, tokens=SOME_TOKENS),
    "eagle3.1": partial(
        Eagle3,
        layers={"model_type": "qwen3", "num_hidden_layers": 2, "attention_bias": True},
        own_embedding=True,
        fc_norm=True,
        norm_output=True,
        **{TAPS: [1, 3]},
    ),
    "eagle3, window": partial(Eagle3, layers=WINDOW | {"num_hidden_layers": 2}),
    "dflash": partial(DFlash, target_layer_ids=[0, 2], **SCALES),
    "dflash, causal window": partial(DFlash, layers=WINDOW),
    "dflash2": partial(DFlash, layers=OPEN_WINDOWS, target_layer_ids=[0, 2], **SELECTOR),
    "dflash2, three taps": partial(DFlash, target_layer_ids=[1], **SELECTOR | {"conv_kernel_size": 3}),
}


@cache
def reference(target, drafter):
    return DRAFTERS[drafter](support.random_model(*TARGETS[target]))


def compile_pair(drafter, folder, targets="cpu", layout="save", **options):
    drafter.target.save_pretrained(folder / "model")
    support.save_tokenizer(folder / "model")
    saved = getattr(drafter, layout)(folder / "drafter")
    return support.compile_for_here(folder / "model", targets, folder / "out", draft=saved, **options)


@pytest.fixture
def artifact(once):
    """The hybrid has a stage for each layer, so that the taps cross stages, some of which only pass them on."""

    def build(target, drafter, folder):
        stages = {"targets": "cpu,cpu,cpu", "split": [1, 1, 1]} if target == "hybrid" else {}
        layout = "save_original" if "original" in drafter else "save"
        compile_pair(reference(target, drafter), folder, layout=layout, **stages)

    return lambda *pair: once("-".join(("drafter", *pair)), partial(build, *pair)) / "out"


def draft_logits(executor, prompts, drafts):
    """For each prompt, the drafter's logits and tokens after it and after each of the drafts."""
    for _, step in support.ragged_steps([prompt[:-1] for prompt in prompts], 23):
        executor.run(step)
    # Each prompt's last page has room for its drafts.
    pages = [chunk.pages for chunk in next(support.ragged_steps(prompts, 1))[1].chunks]
    draft, rows = executor.draft, len(drafts) + 1
    if draft.program.model.block_size:
        blocks = (np.array([prompt[-1], *[MASK_TOKEN] * rows], np.int32) for prompt in prompts)
        starts = (len(prompt) - 1 for prompt in prompts)
        tokens = draft.run(
            Step(
                [
                    Chunk(*each, GREEDY, [GREEDY] * (rows - 1))
                    for each in zip(blocks, starts, pages, strict=True)
                ]
            )
        )
        logits = list(map(draft.logits, range(len(tokens))))
        return np.reshape(logits, (len(prompts), rows, -1)), np.reshape(tokens, (len(prompts), rows))
    chunks, logits, tokens = (
        [Chunk(prompt, 0, own, GREEDY) for prompt, own in zip(prompts, pages, strict=True)],
        [],
        [],
    )
    for token in [*drafts, 0]:
        tokens.append(draft.run(Step(chunks)))
        logits.append(list(map(draft.logits, range(len(prompts)))))
        chunks = [Chunk(np.array([token], np.int32), each.end, each.pages, GREEDY) for each in chunks]
    return np.swapaxes(logits, 0, 1), np.transpose(tokens)


def assert_matches(folder, drafter, lengths=(40, 2, 19), **placement):
    prompts, drafts = (
        [support.without_ties(drafter.target, each) for each in support.sequences(*lengths)],
        [7, 8, 9],
    )
    if isinstance(drafter, Eagle3) and drafter.model.uses_sliding_window_attn:
        # For its later tokens, the reference leaves the window where it was.
        drafts = []
    with closing(
        load_executor(Artifact(folder), max_batch=len(lengths), with_draft=True, **placement)
    ) as executor:
        found = draft_logits(executor, prompts, drafts)
    for prompt, logits, tokens in zip(prompts, *found, strict=True):
        expected = drafter.logits(prompt.tolist(), drafts)
        is_known = np.isfinite(expected)
        np.testing.assert_allclose(logits[is_known], expected[is_known], atol=2e-2)
        assert (logits[~is_known] < -900).all()
        # The reference chooses from the logits that were found, so that rounding decides no tie between them.
        assert tokens.tolist() == drafter.choose(prompt.tolist(), logits)
    if getattr(drafter, "has_selector", False):
        assert (found[0].argmax(-1) != found[1]).any()


PAIRS = [("hybrid", "eagle3"), ("dense", "eagle3, original"), ("dense", "dflash"), ("hybrid", "dflash2")]
MORE_PAIRS = [
    exhaustive("dense", "eagle3.1"),
    exhaustive("dense", "dflash, causal window"),
    exhaustive("dense", "eagle3, window"),
    exhaustive("dense", "dflash2, three taps"),
    exhaustive("phi", "dflash"),
    exhaustive("gemma", "eagle3"),
    exhaustive("gemma", "dflash"),
]


@pytest.mark.parametrize(("target", "drafter"), PAIRS + MORE_PAIRS)
def test_logits_match_the_reference_on_the_cpu(artifact, target, drafter):
    assert_matches(artifact(target, drafter), reference(target, drafter))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "drafter", "cards", "options"),
    [
        ("short", "dflash2", "rtx4090", {}),
        exhaustive("short", "eagle3", "rtx4090", {}),
        exhaustive("dense", "eagle3.1", "rtx5090,rtx5090", {"split": [2, 3]}),
        exhaustive("dense", "dflash", "h100", {}),
        exhaustive("wide", "dflash", "rtx3090+rtx3090", {}),
        exhaustive("mixture", "eagle3", "rtx3090,cpu", {}),
        exhaustive("dense", "dflash, causal window", "rtx5090", {"deterministic": True}),
        exhaustive("hybrid", "dflash2", "rtx3090,rtx3090", {"split": [2, 1]}),
    ],
)
def test_logits_match_the_reference_through_ptx(tmp_path, target, drafter, cards, options):
    folder = compile_pair(reference(target, drafter), tmp_path, cards, candidates=1, **options)
    driver = SimulatedDriver.for_artifact(Artifact(folder))
    # A block of four rows for each prompt makes a small step of three, and a large one of five.
    for lengths in (40, 2, 19), (3, 35, 2, 7, 18):
        assert_matches(folder, reference(target, drafter), lengths, driver=driver, check=len(lengths) == 3)


@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_the_engine_verifies_the_references_drafts_cold_and_from_the_disk(
    artifact, monkeypatch, tmp_path, target, drafter
):
    expected, [prompt] = reference(target, drafter), support.sequences(27)
    for restarted in False, True:
        with infc.Engine(artifact(target, drafter), speculate="draft", disk_cache=tmp_path) as engine:
            seen = drafts_of(engine, monkeypatch, prompt.tolist(), 10)
            assert engine.statistics().cached_tokens == 16 * restarted
        assert len({token for _, drafts in seen for token in drafts}) > 4
        assert [drafts for _, drafts in seen] == [
            expected.drafts(known, len(drafts)) for known, drafts in seen
        ]


@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_random_weights_change_no_answer_even_under_a_grammar(artifact, target, drafter):
    grammars = [
        {"prompt": "Count", "regex": r"([0-9]{2}, ){9}", "temperature": each, "seed": 1} for each in (0, 1)
    ]
    expected = answers(alone(folder := artifact(target, drafter), requests := [*MIXED, *grammars]))
    with infc.Engine(folder, speculate="draft") as engine:
        for _ in range(2):
            assert answers(completions := together(engine, requests)) == expected
            assert all(each.usage.drafted_tokens for each in completions)
        assert total(completions, "cached_tokens") > 100


@pytest.mark.parametrize(("target", "drafter"), [PAIRS[0], *PAIRS[2:]])
def test_a_drafter_that_has_learnt_the_answer_has_its_drafts_accepted(artifact, tmp_path, target, drafter):
    request = {"prompt": support.sequences(20)[0].tolist(), "max_tokens": 30, "ignore_eos": True}
    [plain] = alone(artifact(target, drafter), [request])
    with infc.Engine(artifact(target, drafter), speculate="draft") as engine:
        assert engine.generate(**request).usage.accepted_tokens < 5

    text = [*request["prompt"], *plain.token_ids]
    known = {"tokens": sorted({*text, *range(300)}, key=lambda token: token not in text)[: len(SOME_TOKENS)]}
    taught = DRAFTERS[drafter](reference(target, drafter).target, **known if "eagle3" in drafter else {})
    folder = compile_pair(taught.train(text, 21, steps=40), tmp_path)
    with infc.Engine(folder, speculate="draft") as engine:
        # A little noise changes no token, but takes the selector and the sampler along their other path.
        for temperature in 0, 1e-4:
            drafted = engine.generate(**request, temperature=temperature)
            assert drafted.token_ids == plain.token_ids
            assert drafted.usage.accepted_tokens >= 20


def test_linked_weights_come_from_both_checkpoints_and_survive_a_rebuild(tmp_path, monkeypatch):
    drafter = reference(*PAIRS[2])
    compile_pair(drafter, tmp_path, weights="link")
    rebuilt = support.compile_for_here(tmp_path / "out", "cpu,cpu", tmp_path / "again", split=[2, 3])
    [prompt], folders = support.sequences(9), [tmp_path / "model", tmp_path / "drafter"]
    monkeypatch.setenv("INFC_CACHE", str(tmp_path / "cache"))
    with infc.Engine(rebuilt, speculate="off", weights_from=folders) as engine:
        assert engine.generate(prompt.tolist(), max_tokens=1).token_ids
    with infc.Engine(rebuilt, speculate="draft", weights_from=folders) as engine:
        seen = drafts_of(engine, monkeypatch, prompt.tolist(), 6)
    assert seen and all(drafts == drafter.drafts(known, len(drafts)) for known, drafts in seen)


@pytest.mark.parametrize(
    ("target", "drafter"),
    [PAIRS[1], PAIRS[3], exhaustive(*PAIRS[2]), exhaustive("dense", "dflash, causal window")],
)
def test_a_gguf_file_gives_the_references_logits(tmp_path, target, drafter):
    assert_matches(
        compile_pair(reference(target, drafter), tmp_path, layout="save_gguf"), reference(target, drafter)
    )


@pytest.mark.parametrize(
    ("drafter", "targets"),
    [("dflash", "cpu+cpu"), exhaustive("eagle3", "cpu+cpu"), exhaustive("dflash2", "cpu+cpu,cpu")],
)
def test_a_drafter_runs_beside_devices_that_share_every_layer(tmp_path, drafter, targets):
    folder = compile_pair(reference("wide", drafter), tmp_path, targets)
    assert any(
        weight.cut for shard in Artifact(folder).manifest.shards.values() for weight in shard.weights.values()
    )
    assert_matches(folder, reference("wide", drafter), threads=2)
    expected = answers(alone(folder, MIXED, threads=2))
    with infc.Engine(folder, speculate="draft", threads=2, disk_cache=tmp_path / "disk") as engine:
        assert answers(together(engine, MIXED)) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("drafter", ["eagle3", "dflash"])
def test_a_quantised_model_with_an_adapter_answers_as_it_does_with_no_drafter(tmp_path, drafter):
    save_adapter(
        support.random_model(*TARGETS["dense"]), tmp_path / "lora", target_modules=["v_proj", "lm_head"]
    )
    options = {"quant": "q8_0", "kv": "int8", "lora": {"tuned": tmp_path / "lora"}}
    folder = compile_pair(reference("dense", drafter), tmp_path, **options)
    plain = support.compile_for_here(tmp_path / "model", "cpu", tmp_path / "plain", **options)
    requests = [*MIXED[:3], *(fields | {"model": "tuned"} for fields in MIXED[3:])]
    with infc.Engine(folder, speculate="draft") as engine:
        assert answers(together(engine, requests)) == answers(alone(plain, requests))


@pytest.mark.exhaustive
def test_a_gguf_model_takes_a_drafter_of_safetensors(tmp_path):
    drafter = reference("dense", "dflash")
    metadata = gguf_writer.metadata_of("llama", block_count=5)
    model = gguf_writer.write(
        tmp_path / "model.gguf", metadata, gguf_writer.tensors_of(drafter.target, "llama")
    )
    folder = support.compile_for_here(
        model, "cpu", tmp_path / "out", draft=drafter.save(tmp_path / "drafter")
    )
    assert_matches(folder, drafter)

"""Adapters that PEFT saved, against PEFT."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch

import infc
import support
from adapter_support import SPARSE, WIDE, assert_matches, evaluated, finished, mixed_steps, save_adapter
from gguf_writer import metadata_of, tensors_of, write
from infc.artifact.reader import Artifact
from infc.artifact.schema.program import argument_names
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from infc.weights.loader import load_weight
from quantized_models import gptq, write_quantized

slow = pytest.mark.slow


def two_adapters(model, folder):
    """One of every matrix, and one in bf16 of every third. Returns the base's and PEFT's models, and `lora`."""
    kinds = "Linear", "Conv1D", "Embedding"
    modules = (name for name, each in model.named_modules() if type(each).__name__.endswith(kinds))
    names = [name for name in modules if "wpe" not in name and "rotary" not in name]
    whole = save_adapter(model, folder / "whole", target_modules=names, r=4)
    some = save_adapter(model, folder / "some", "bfloat16", target_modules=names[2::3], r=5, lora_alpha=3)
    return (model, whole, some), {name: folder / name for name in ("whole", "some")}


def assert_ir_matches(part, models):
    prompts = support.sequences(9, 20, 13)
    expected = [support.reference_logits(*each)[-1] for each in zip(models, prompts, strict=True)]
    np.testing.assert_allclose(evaluated(part, prompts), expected, atol=2e-2)


def calls(part):
    program = part.program
    return [len(block.calls) for block in program.blocks]


@pytest.mark.parametrize(
    "family",
    [
        "gpt2",
        pytest.param("phi3", marks=slow),
        pytest.param("qwen3_5_moe", marks=slow),
        pytest.param("gemma3", marks=slow),
        *(pytest.param(each, marks=slow) for each in ("llama3", "qwen3_next", "gpt_oss", "gemma4_moe")),
    ],
)
def test_the_ir_of_a_family_matches_peft(checkpoint, tmp_path, family):
    models, lora = two_adapters(support.random_model(*support.FAMILIES[family]), tmp_path)
    part = finished(checkpoint(family), lora)["model"]
    assert_ir_matches(part, models)
    if family in ("gpt2", "phi3"):
        # One launch more for each of a layer's four inputs, and one for the head's gains.
        assert calls(part)[1:] == [9, 10, 3]


def test_over_an_act_order_checkpoint_the_ir_matches_peft_over_its_values(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    model = write_quantized(
        tmp_path / "base",
        "llama",
        settings,
        lambda name, shape: "_proj" in name and gptq(shape, order=shape[1]),
    )
    models, lora = two_adapters(model, tmp_path)
    [part] = finished(tmp_path / "base", lora).values()
    assert_ir_matches(part, models)
    assert calls(part)[1] == 5 + 8 + 1


@slow
def test_over_a_gguf_file_whose_query_and_key_rows_are_permuted_the_ir_matches_peft(llama, tmp_path):
    path = write(tmp_path / "model.gguf", metadata_of("llama"), tensors_of(llama, "llama"))
    models, lora = two_adapters(llama, tmp_path)
    assert_ir_matches(finished(path, lora)["model"], models)


@slow
def test_adapters_change_no_format_and_without_narrow_arithmetic_add_half_the_launches(
    checkpoint, llama, tmp_path
):
    save_adapter(llama, tmp_path, **WIDE)
    options = {"quant": "q4_k_m", "kv": "fp8"}
    base, adapted, exact = (
        finished(checkpoint("llama"), lora, **options, **more)["model"]
        for lora, more in ((None, {}), ({"a": tmp_path}, {}), ({"a": tmp_path}, {"activation_bits": 16}))
    )
    assert base.program.weights.items() <= adapted.program.weights.items()
    assert base.program.caches == adapted.program.caches
    assert [calls(each)[1] for each in (base, exact, adapted)] == [5, 9, 13]


def test_numbers_outside_the_range_of_f16_are_kept(checkpoint, llama, tmp_path):
    tuned = save_adapter(llama, tmp_path, **SPARSE)
    for name, parameter in tuned.named_parameters():
        parameter.data *= 1e-9 if "lora_A" in name else 1e9 if "lora_B" in name else 1
    tuned.save_pretrained(tmp_path)
    assert_ir_matches(
        finished(checkpoint("llama"), {"a": tmp_path, "b": tmp_path})["model"], (llama, tuned, tuned)
    )


@slow
def test_a_built_in_draft_shares_the_bases_embedding_and_head_but_no_adapter(checkpoint, tmp_path):
    _, lora = two_adapters(support.random_model(*support.FAMILIES["qwen3_5"]), tmp_path)
    parts = finished(checkpoint("qwen3_5"), lora, draft="builtin", weights="random")
    model, draft = (parts[role].program for role in ("model", "draft"))
    assert set(draft.borrowed) == {
        "weight:model.embed_tokens.weight",
        "weight:lm_head.weight",
        "cache:hidden",
    }
    own = [name for name in argument_names((model.head,), "weight") if name.startswith("adapters.")]
    assert own and all(model.weights[name].file for name in own) and not draft.weights.keys() & own


def on_cards(model, folder, lora, **options):
    return Artifact(
        support.compile_for_here(
            model, "rtx3090,rtx5090", folder, lora=lora, candidates=1, split=[1, 1], **options
        )
    )


def assert_cards_match(artifact, models):
    driver = SimulatedDriver.for_artifact(artifact)
    with closing(load_executor(artifact, driver=driver, max_batch=3, check=False)) as pipeline:
        assert [stage.device.card.capability for stage in pipeline.stages] == [86, 120]
        # One step with many tokens, and one with few.
        assert_matches(pipeline, models, (3, 10, 9), 8)


@slow
@pytest.mark.exhaustive
def test_two_different_simulated_cards_match_peft(checkpoint, llama, tmp_path):
    targets = {"one": ["q_proj", "v_proj"], "two": ["v_proj", "lm_head"]}
    tuned = [save_adapter(llama, tmp_path / name, target_modules=each) for name, each in targets.items()]
    artifact = on_cards(checkpoint("llama"), tmp_path / "out", {name: tmp_path / name for name in targets})
    assert_cards_match(artifact, (llama, *tuned))


def dequantized(model, artifact):
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data = torch.from_numpy(load_weight(artifact, name).dense().copy())
    return model


@slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.exhaustive
def test_over_quantised_weights_cards_match_peft_over_their_values(
    checkpoint, llama, tmp_path, deterministic
):
    _, lora = two_adapters(llama, tmp_path / "first")
    artifact = on_cards(
        checkpoint("llama"), tmp_path / "out", lora, quant="q4_k", deterministic=deterministic
    )
    assert_cards_match(artifact, two_adapters(dequantized(llama, artifact), tmp_path / "again")[0])


@slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", *map(support.exhaustive, ["gemma4_shared", "gpt2"])])
def test_a_family_compiled_for_the_cpu_matches_peft_and_keeps_the_bases_bits(checkpoint, tmp_path, family):
    models, lora = two_adapters(support.random_model(*support.FAMILIES[family]), tmp_path)
    adapted, plain = (
        support.compile_for_here(checkpoint(family), "cpu,cpu", tmp_path / name, lora=given)
        for name, given in (("adapted", lora), ("plain", None))
    )
    with closing(load_executor(Artifact(adapted), max_batch=3)) as pipeline:
        assert_matches(pipeline, models, (9, 20, 13), 11)
    with infc.Engine(adapted) as one, infc.Engine(plain) as other:
        ours, theirs = (support.answers(support.together(each, support.MIXED)) for each in (one, other))
    assert ours == theirs


@slow
def test_over_quantised_weights_the_cpu_matches_peft_over_their_values(checkpoint, llama, tmp_path):
    _, lora = two_adapters(llama, tmp_path / "first")
    artifact = Artifact(
        support.compile_for_here(checkpoint("llama"), "cpu", tmp_path / "out", quant="q4_k_m", lora=lora)
    )
    models, _ = two_adapters(dequantized(llama, artifact), tmp_path / "again")
    prompts = support.sequences(9, 20, 13)
    [(_, step)] = mixed_steps(prompts, 20)
    with closing(load_executor(artifact, max_batch=3)) as pipeline:
        pipeline.run(step)
        for index, (model, prompt) in enumerate(zip(models, prompts, strict=True)):
            expected = support.reference_logits(model, prompt)[-1]
            # The CPU rounds activations to bytes, and this is the bound that `check_model` has for that.
            assert np.linalg.norm(pipeline.logits(index) - expected) < 5e-2 * np.linalg.norm(expected)


@slow
def test_linked_quantised_weights_and_a_draft_leave_every_answer_as_it_is(checkpoint, llama, tmp_path):
    _, lora = two_adapters(llama, tmp_path)
    base, names = checkpoint("llama"), [None, "whole", "some"] * 2
    requests = [request | {"model": name} for request, name in zip(support.MIXED, names, strict=True)]

    def answers(requests, speculate="off", **options):
        artifact = support.compile_for_here(base, "cpu", tmp_path / "out", quant="q4_k_m", **options)
        with infc.Engine(
            artifact, weights_from=base if "weights" in options else None, speculate=speculate
        ) as engine:
            completions = support.together(engine, requests)
        assert any(each.usage.drafted_tokens for each in completions) == (speculate == "draft")
        return support.answers(completions)

    mixed = answers(requests, lora=lora)
    assert answers(requests, "draft", lora=lora, weights="link", draft=base) == mixed
    assert answers(requests[::3]) == mixed[:4:3]

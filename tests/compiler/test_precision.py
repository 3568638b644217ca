import json
import re
from bisect import bisect
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import infc
import support
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.cli import infc as command_line
from infc.compiler.build import Build
from infc.compiler.frontend.interface import SmallTensorReader
from infc.compiler.frontend.registry import open_model
from infc.compiler.options import CompileOptions, as_rules, overridden
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.precision import pass_options
from infc.compiler.planning.program import Signature
from infc.compiler.planning.stages import plan_stages
from infc.compiler.programs import compile_program, trace_programs
from infc.formats.kv_cache import PAGE_TOKENS
from infc.ir.evaluator import Evaluator
from infc.passes.choose_formats import weight_formats
from infc.passes.options import PassOptions
from infc.passes.page_attention import page_attention
from infc.passes.pipeline import LAST_SIMPLIFICATION, run_passes
from infc.targets.catalog import TargetDevice

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 2}
OUTLIERS = [5, 7, 14]


def simplified(source):
    passes = run_passes(source.module, PassOptions(source.max_context))
    return next(module for name, module in passes if name == LAST_SIMPLIFICATION)


def random_source(folder, model_type, settings):
    import transformers

    transformers.AutoConfig.for_model(model_type, **support.COMMON | settings).save_pretrained(folder)
    return support.read_source(folder, with_weights=False)


def widened(source, quant):
    formats = weight_formats(simplified(source), PassOptions(source.max_context, quant))
    assert set(formats.values()) == {quant.removesuffix("_m"), "q6_k"}
    return {name for name, format in formats.items() if format == "q6_k"}


def test_a_mix_widens_what_llama_cpp_widens(tmp_path):
    source = random_source(tmp_path, "llama", WIDE | {"num_hidden_layers": 30, "tie_word_embeddings": True})
    # From llama-quantize, on SmolLM2-135M.
    layers = 0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29
    assert widened(source, "q4_k_m") == {"model.embed_tokens.weight"} | {
        f"model.layers.{layer}.{name}.weight"
        for layer in layers
        for name in ("self_attn.v_proj", "mlp.down_proj")
    }


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gpt2", ["wte.weight", "1.attn.c_attn.weight.T[512:768]", "1.mlp.c_proj.weight.T"]),
        ("phi3", ["lm_head.weight", "1.self_attn.qkv_proj.weight[384:512]", "1.mlp.down_proj.weight"]),
        ("olmo2", ["lm_head.weight", "1.self_attn.v_proj.weight", "1.mlp.down_proj.weight"]),
    ],
)
def test_the_sensitive_matrices_are_found_in_fused_tensors_and_behind_norms(tmp_path, model_type, expected):
    names = widened(random_source(tmp_path, model_type, WIDE), "q5_k_m")
    assert {re.sub(r"^(transformer\.(h\.)?|model\.layers\.)", "", name) for name in names} == set(expected)


def test_overrides_match_either_name_and_the_last_wins():
    names = {
        "layers.1.o_proj": ["layers.1.o_proj", "blk.1.attn_output.weight"],
        "layers.1.down_proj": ["layers.1.down_proj", "blk.1.ffn_down.weight"],
        "layers.12.down_proj": ["layers.12.down_proj", "blk.12.ffn_down.weight"],
        "lm_head": ["lm_head", "output.weight"],
    }
    rules = as_rules({"down_proj": "q8_0", "blk.[0-9].ffn_*": "Q6_K", "output.weight": "f16"})
    assert overridden(rules, names) == {
        "layers.1.down_proj": "q6_k",
        "layers.12.down_proj": "q8_0",
        "lm_head": "f16",
    }
    with pytest.raises(infc.InfcError, match=r"'ffn_up' matches none.*blk\.1\.ffn_down\.weight"):
        overridden(["ffn_up=q8_0"], names)


@pytest.mark.parametrize(
    ("rule", "phrase"),
    [("down", "PATTERN=FORMAT"), ("=q8_0", "PATTERN=FORMAT"), ("down=q4_k_m", "Unknown format")],
)
def test_a_malformed_override_is_refused_before_the_model_is_opened(rule, phrase):
    with pytest.raises(infc.InfcError, match=phrase):
        infc.compile("./absent", "cpu", quant_override=rule)


def test_the_draft_follows_quant_but_not_the_overrides(checkpoint, caplog):
    model = checkpoint("llama")
    parts = trace_programs(
        Build(model, "cpu", draft=model, quant="q4_0", quant_override=["down=q6_k"]).inputs, None
    )
    name = "model.layers.0.mlp.down_proj.weight"
    assert [part.program.weights[name].format for part in parts.values()] == ["q8_0", "q4_0"]
    assert f"{name} is q8_0" in caplog.text


def test_a_quantised_source_keeps_its_formats_or_gets_a_notice(checkpoint, caplog):
    source = support.read_source(checkpoint("llama"))
    source = replace(source, formats=dict.fromkeys(source.formats, "q5_0"))

    def formats(**options):
        inputs = Build(checkpoint("llama"), "cpu", **options).inputs
        program = compile_program(
            "model", Signature(), inputs.checkpoints["model"], source, inputs.options, None
        ).program
        return {weight.format for weight in program.weights.values()} - {"table"}

    assert formats(quant_override=["lm_head=f16"]) == {"q5_0", "f16"} and not caplog.text
    assert formats(quant_override=["v_proj=q4_0"]) == {"q5_0", "q4_0"}
    assert "2 of the model's matrices are quantised already (q5_0)" in caplog.text


def test_room_in_the_cache_is_judged_by_the_real_size(checkpoint, tmp_path, monkeypatch):
    options = {"quant": "q4_0", "quant_override": ["lm_head=f32"], "cache_dir": tmp_path}
    build = Build(checkpoint("llama"), "cpu", **options)
    real = trace_programs(build.inputs, None)["model"].program.weight_bytes(0, 2)
    assert build.inputs.max_packed_bytes() > real
    monkeypatch.setattr(BuildCache, "has_room_for", lambda _, size: size <= real)
    assert build._packed_bytes() == real


def save_with_outliers(folder, family, change):
    import torch

    model = support.random_model(family, support.GROUPED)
    with torch.no_grad():
        change(model.model.layers[1].self_attn, torch.tensor([200.0, -186.0, 170.0]))
    model.save_pretrained(folder)
    support.save_tokenizer(folder)


def large_biases(attention, sizes):
    attention.k_proj.bias[OUTLIERS] = sizes


def large_norms(attention, sizes):
    """The queries make up for them, so the model's scores are ordinary."""
    attention.k_norm.weight[[7, 7 + attention.head_dim // 2]] = sizes[0]
    attention.q_norm.weight[[7, 7 + attention.head_dim // 2]] = 1 / sizes[0]


@pytest.fixture(scope="module")
def biased(once):
    return once("checkpoint-biased", lambda folder: save_with_outliers(folder, "qwen2", large_biases))


def paged(folder, *choices):
    """For each choice of options, the format of each layer's keys, and the error of the logits."""
    source, opened = support.read_source(folder), open_model(str(folder), True, BuildCache())
    module, [(_, step)] = simplified(source), support.ragged_steps(support.sequences(100), 100)

    def weight(op):
        return (
            support.source_values(folder, source, op)
            if "tensor" in op.attributes
            else module.constants[op["name"]]
        )

    [exact] = Evaluator(weight).run(module, step)
    for options in choices:
        changed = page_attention(module, pass_options("generate", opened, source, CompileOptions(**options)))
        formats = [op["format"] for op in changed.functions[0].ops if op.attributes.get("role") == "keys"]
        yield (
            formats,
            np.linalg.norm(Evaluator(weight, 112).run(changed, step)[0] - exact) / np.linalg.norm(exact),
        )


@pytest.mark.parametrize("family", ["llama", "yarn", "qwen2", "qwen3", "gpt2"])
def test_an_ordinary_model_keeps_the_kv_format_that_was_asked_for(checkpoint, family):
    [(fp8, _), (int8, _)] = paged(checkpoint(family), {"kv": "fp8"}, {"kv": "int8"})
    assert fp8 == ["fp8"] * 2 and int8 == ["int8"] * 2


@pytest.mark.parametrize("kv", ["fp8", "int8"])
def test_a_layer_with_a_few_key_biases_near_200_stays_f16(biased, kv):
    [(formats, error), (forced, forced_error)] = paged(biased, {"kv": kv}, {"kv": kv, "force_kv": True})
    assert formats == [kv, "f16"] and forced == [kv, kv]
    assert error < forced_error


def test_large_key_norms_harm_int8_but_not_fp8(tmp_path):
    save_with_outliers(tmp_path, "qwen3", large_norms)
    fp8, int8, forced = paged(tmp_path, {"kv": "fp8"}, {"kv": "int8"}, {"kv": "int8", "force_kv": True})
    assert fp8[0] == ["fp8", "fp8"] and int8[0] == ["int8", "f16"]
    assert max(fp8[1], int8[1]) < forced[1] / 2


@pytest.mark.parametrize("options", [{}, {"quant": "q4_k_m"}, {"quant_override": ["mlp=f32"]}])
@pytest.mark.slow
def test_advice_counts_on_the_overrides_and_on_layers_that_stay_f16(biased, options):
    def part(**changes):
        return trace_programs(Build(biased, "cpu", **options | changes).inputs, None)["model"]

    def refusal(traced, memory):
        targets, limits = [TargetDevice(None, memory)], CompileOptions(max_context=support.CONTEXT)
        try:
            plan_stages(
                PlacementProblem(
                    {"model": traced.program}, targets, limits, {"cpu": 0}, {"model": traced.choices}
                )
            )
        except infc.InfcError as error:
            return str(error)

    def least_memory(traced):
        return bisect(range(1 << 23), False, key=lambda memory: not refusal(traced, memory or 1))

    usual = part()
    for name, value in ("kv", "fp8"), ("quant", "q4_0"):
        least = least_memory(part(**{name: value}))
        alone = f"with --{name} {value}(,|\\.)"
        assert re.search(alone, refusal(usual, least)) and not re.search(alone, refusal(usual, least - 1))


@pytest.fixture(scope="module")
def mixed_artifact(once, biased):
    flags = "--target", "cpu", "--kv", "fp8", "--quant", "q4_k_m", "--quant-override", "*.0.*up_proj=f16"

    def build(folder):
        with support.one_c_library():
            result = CliRunner().invoke(command_line, ["compile", str(biased), *flags, "-o", str(folder)])
        assert result.exit_code == 0 and result.stderr.count("stays f16 in layer 1 of the model") == 1

    return once("mixed", build)


@pytest.mark.slow
def test_inspect_shows_the_mix(mixed_artifact):
    shown = CliRunner().invoke(command_line, ["inspect", str(mixed_artifact), "--tensors"]).stdout
    assert "KV: fp8; f16 in layer 1." in shown and re.search(r"0\.mlp\.up_proj\.weight +f16", shown)
    summary = json.loads(CliRunner().invoke(command_line, ["inspect", str(mixed_artifact), "--json"]).stdout)
    assert set(summary["weight_formats"]) == {"q5_0", "q8_0", "f16", "table"}
    assert summary["kv_layers"] == {"fp8": [0], "f16": [1]}
    # Keys and values of two heads of 16: a byte each and a scale in one layer, and two bytes in the other.
    assert summary["stages"][0]["kv_bytes_per_token"] == 2 * 2 * ((16 + 4) + 2 * 16)


@pytest.mark.slow
def test_mixed_formats_in_one_stage_match_the_evaluator(mixed_artifact):
    from infc.runtime.checks.model import check_model
    from infc.runtime.loading.loader import load_executor

    with closing(load_executor(artifact := Artifact(mixed_artifact))) as pipeline:
        finding = check_model(artifact, pipeline)
    assert finding.error <= finding.allowed


@pytest.mark.slow
def test_pages_of_mixed_formats_come_back_from_ram_and_from_disk(mixed_artifact, tmp_path):
    prompts, fields = (
        [each.tolist() for each in support.sequences(70, 70, 70)],
        {"max_tokens": 8, "logprobs": True},
    )
    options = {"kv_memory": support.kv_memory(mixed_artifact, 6), "ram_cache": "1MB", "disk_cache": tmp_path}
    with infc.Engine(mixed_artifact, **options) as engine:
        cold, *_, from_ram = (engine.generate(prompt, **fields) for prompt in (*prompts, prompts[0]))
    with infc.Engine(mixed_artifact, **options) as engine:
        from_disk = engine.generate(prompts[0], **fields)
    assert from_ram.usage.cached_tokens == from_disk.usage.cached_tokens == 4 * PAGE_TOKENS
    assert support.answers([from_ram, from_disk]) == support.answers([cold, cold])


@pytest.mark.slow
def test_a_key_bias_is_read_from_the_hub_without_its_file(tmp_path):
    from safetensors import safe_open

    from infc.artifact.schema.sources import TensorRef, WeightSource

    opened = open_model("openai-community/gpt2", True, BuildCache())
    tensor = TensorRef(file="model.safetensors", name="h.3.attn.c_attn.bias")
    reader = SmallTensorReader(replace(opened.folder, path=tmp_path))
    remote = reader.values(WeightSource(tensor=tensor), (2304,))
    with safe_open(opened.reader().tensor(tensor).path, "numpy") as file:
        np.testing.assert_array_equal(remote, file.get_tensor(tensor.name))

"""Every weight format's decoders, in a matmul and in a lookup, on both back ends."""

from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

import support
from declared_skips import NO_INSTRUCTION_SET
from infc.artifact.libraries import usable_libraries
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler.backends.base import kernels_only_artifact
from infc.compiler.backends.cpu.c_compiler import CCompiler, best_instruction_set, instruction_sets
from infc.compiler.backends.cpu.libraries import LibraryBuilder, configure
from infc.compiler.backends.cuda.cubins import build, cuda_kernels
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.lowering.kernels import lower
from infc.formats.packing import QuantizedFields, pack
from infc.formats.weights import FORMATS
from infc.host.processor import worker_threads
from infc.ir.parser import parse_module
from infc.runtime.checks.kernels import KernelCheck, random_step
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.device import CudaDevice
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards
from infc.templates.triton.launches import jobs_for

# The others are in the selftest's cases. These integer formats have every width, block and kind of zero point.
SAMPLE = (
    *("q2_k", "q3_k", "q4_0", "q4_1", "iq4_nl", "iq4_xs", "fp8", "nvfp4", "mxfp4", "iq1_wide", "iq2_wide"),
    *("iq3_xxs_wide", "iq3_s_wide", "int4_g128z", "int8_g256", "int3_g64zw", "int2_g32z"),
)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def functions(name):
    """Where the format allows it, the rows end inside a record, and the columns are stored in another order."""
    format = FORMATS[name]
    columns = 512 if format.has_integer_groups else 480
    table, places = (f", %2: f32[{columns}]", ", %2") if name.startswith("int") else ("", "")
    return parse_module(f"""func product_{name}(%0: f32[T,{columns}], %1: packed.{name}[64,{columns}]{table}) {{
      %3 = linear {{
        %3 = quantized_matmul(%0, %1{places}) : f32[T,64]
      }}
      return %3
    }}
    func lookup_{name}(%0: packed.{name}[64,{columns}]) {{
      %1 = quantized_gather(%0) <by="tokens"> : f32[T,{columns}]
      return %1
    }}""").functions


def assert_right(function, device, rows, scale=1.0):
    with KernelCheck(function, random_step(function, rows, 320, 64), device, scale) as trial:
        assert (finding := trial.check()).passed, finding
        device.read(
            trial.addresses[-1], result := np.empty(4 * rows * function.results[0].type.size, np.uint8)
        )
        device.synchronize()
    return result.tobytes()


def cpu_results(like, folder, listed, sets, counts):
    """For each build that this processor runs, the bytes of every result. All are checked against the evaluator."""
    with worker_threads() as pool:
        builder = LibraryBuilder(CCompiler(), BuildCache(), pool)
        kernels = builder.kernels([configure(lower(each, 320), {}) for each in listed], folder, sets)()
    artifact, results = kernels_only_artifact(Artifact(like), folder, {"cpu": kernels}), {}
    for library in usable_libraries(kernels.libraries):
        with closing(CpuDevice(artifact, 1, library=library)) as device:
            results[library.name] = [assert_right(each, device, rows) for each in listed for rows in counts]
    return results


@pytest.mark.slow
def test_on_the_cpu(cpu_artifact, tmp_path):
    listed = [function for name in SAMPLE for function in functions(name)]
    results = cpu_results(cpu_artifact, tmp_path, listed, instruction_sets(wide=True), (1, 7))
    assert "avx512" not in results or results["avx512"] == results["avx2"]


@pytest.mark.slow
@pytest.mark.skipif(best_instruction_set(wide=True).name != "avx512", reason=NO_INSTRUCTION_SET)
def test_avx512_gives_the_bits_of_avx2(cpu_artifact, tmp_path):
    listed = [functions(name)[0] for name in ("q4_k", "q5_k", "q6_k", "q8_0")]
    for kv, width in ("f16", 64), ("fp8", 80), ("int8", 128), ("f16", 40):
        cache = f"{kv}[P,2,{width}]"
        listed += parse_module(f"""func attention{width}(%0: f32[T,6,{width}], %1: {cache}, %2: {cache}) {{
          %3 = paged_attention(%0, %1, %2) <scale=0.1, window=0> : f32[T,6,{width}]
          return %3
        }}""").functions
    results = cpu_results(cpu_artifact, tmp_path, listed, instruction_sets(wide=True)[:2], (1, 5, 6, 300))
    assert results["avx512"] == results["avx2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "name"),
    [case if case[0] % 3 == 2 else support.exhaustive(*case) for case in enumerate((*SAMPLE, "q6_k"))],
)
def test_on_a_simulated_card(cpu_artifact, tmp_path, index, name):
    """Each width of tile takes another path through a record."""
    card = cards()[("rtx3090", "rtx4090", "h100", "rtx5090")[index % 4]]
    product, lookup = functions(name)
    jobs = {job.part: job for job in jobs_for(lower(product, 320), card, activation_bits=8)}
    prologue = jobs["prologue"]
    [embedding] = jobs_for(lower(lookup, 320), card)

    def first(job, width=None):
        config = next(each for each in job.configs if width in (None, each.tile_columns))
        return build(job, config, triton)

    with closing(TritonPool(BuildCache())) as triton:
        for rows, function, built in (
            (3, lookup, [first(embedding)]),
            (1, product, [first(jobs["one"], (128, 256)[index % 2])] if "one" in jobs else []),
            (3, product, [first(prologue), first(jobs["few"], (256, 128)[index % 2])]),
            (20, product, [first(prologue), first(jobs["some"], 64)]),
        ):
            if built:
                assert_right_on_card(cpu_artifact, tmp_path, function, built, rows)


def assert_right_on_card(like, tmp_path, function, built, rows, scales=(1.0,)):
    with closing(card_with(like, tmp_path, function, built)) as device:
        for scale in scales:
            assert_right(function, device, rows, scale)
        assert device.reset_scratch()


def card_with(like, tmp_path, function, built):
    card, folder = built[-1].job.card, tmp_path / built[-1].job.name
    launches = {function.name: [each.write(folder, each.job.name) for each in built]}
    artifact = kernels_only_artifact(Artifact(like), folder, {card.name: cuda_kernels(built, launches)})
    driver = SimulatedDriver([simulated_card(card)], [artifact])
    return CudaDevice(driver, driver.cards()[0], artifact, card.name)


def with_f16acc(product, target):
    prologue, *_, many = jobs_for(lower(product, 320), cards()[target], activation_bits=16)
    with closing(TritonPool(BuildCache())) as triton:
        built = [build(job, job.configs[0], triton) for job in (prologue, many)]
    assert built[1].candidate.arithmetic == "f16acc"
    return built


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [("q6_k", "rtx5090"), ("fp8", "rtx3090"), ("int8_g256", "rtx4090")],
)
def test_a_prompt_accumulated_in_fp16_is_right_at_any_scale(cpu_artifact, tmp_path, name, target):
    product, _ = functions(name)
    assert_right_on_card(cpu_artifact, tmp_path, product, with_f16acc(product, target), 135, (1.0, 1e-9, 1e9))


@pytest.mark.slow
def test_accumulating_in_fp16_adds_little_to_the_error_of_q8_0_and_does_not_overflow(cpu_artifact, tmp_path):
    """gguf's quantiser gives q8_0's own error. Each kind of row and of token is judged alone."""
    (product, _), generator = functions("q8_0"), np.random.default_rng(0)
    weights = generator.standard_normal((4, 16, 480)) * np.array([0.002, 0.02, 30, 10])[:, None, None]
    weights[3] += 450
    tokens = generator.standard_normal((3, 45, 480))
    # One activation is 10,000 times the others, and meets weights of zero, so it hides no error.
    tokens[1, :, 7], weights[:, :, 7] = 1e4, 0
    tokens[2] = 1.999 - 0.01 * np.abs(tokens[2])
    weights, tokens = (each.reshape(-1, 480).astype(np.float32) for each in (weights, tokens))
    blocks = gguf.quants.quantize(weights, Q8_0)
    rounded, parts = gguf.quants.dequantize(blocks, Q8_0), blocks.reshape(64, -1, 34)
    fields = QuantizedFields(
        (parts[..., 2:] ^ 128).reshape(64, -1), parts[..., :2].copy().view(np.float16)[..., 0]
    )
    with (
        closing(card_with(cpu_artifact, tmp_path, product, with_f16acc(product, "rtx4090"))) as device,
        KernelCheck(product, random_step(product, 135, 320, 64), device) as trial,
    ):
        for address, data in zip(
            trial.addresses, (tokens, pack(FORMATS["q8_0"], fields).words), strict=False
        ):
            device.write(address, data)
        trial.run(product.name)
        device.read(trial.addresses[-1], found := np.empty((135, 64), np.float32))
        device.synchronize()
    exact, expected = (tokens.astype(np.float64) @ each.T for each in (weights, rounded))
    own, added = (np.square(each - expected).reshape(3, 45, 4, 16).mean((1, 3)) for each in (exact, found))
    # Where all products have one sign, q8_0's errors cancel, so the bound is fp16's own precision.
    assert np.abs(found / expected - 1)[90:, 48:].max() < 2**-9
    assert (added / own)[:, :3].max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "bits", "arithmetic"),
    [
        ("q2_k", "rtx3090", 8, "int8"),
        ("q4_1", "h100", 8, "int8"),
        ("int3_g64zw", "rtx4090", 8, "int8"),
        ("nvfp4", "rtx4090", 4, "int8"),
        ("mxfp4", "rtx5090", 8, "int8"),
        ("fp8", "rtx4090", 8, "fp8"),
        ("nvfp4", "rtx5090", 4, "fp4"),
        ("mxfp4", "rtx5090", 4, "fp4"),
    ],
)
def test_a_prompt_in_narrow_numbers_is_within_their_bound(
    cpu_artifact, tmp_path, name, target, bits, arithmetic
):
    product, _ = functions(name)
    prologue, *_, many = jobs_for(lower(product, 320), cards()[target], activation_bits=bits)
    config = next(each for each in many.configs if each.activation_bits < 16)
    with closing(TritonPool(BuildCache())) as triton:
        built = [build(prologue, prologue.configs[0], triton), build(many, config, triton)]
    assert built[1].candidate.arithmetic == arithmetic
    assert_right_on_card(cpu_artifact, tmp_path, product, built, 135)


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("q4_k", "rtx4090", {"deterministic": True, "activation_bits": 8}),
        ("q4_k", "l40s", {"activation_bits": 16}),
        ("bf16", "rtx4090", {"activation_bits": 8}),
        ("fp8", "a100", {"activation_bits": 8}),
    ],
)
def test_fp16_is_the_only_choice_where_narrow_numbers_are_barred_or_useless(name, target, options):
    kernel = lower(functions("q4_k")[0], 320)
    [output] = kernel.outputs
    matrices = (replace(output.matrices[0], format=FORMATS[name]),)
    jobs = jobs_for(
        replace(kernel, outputs=(replace(output, matrices=matrices),)), cards()[target], **options
    )
    assert {each.arithmetic for job in jobs for each in job.candidates.values()} == {"f16"}


WIDE_ROWS = """func wide(%0: f32[T,2,2500], %1: f32[T,2], %2: f32[T,20,200]) {
  %7, %10 = rows {
    %3 = slice(%0) <axis=0, start=1, stop=2> : f32[T,1,2500]
    %4 = max(%1) : f32[T,1]
    %5 = reshape(%4) <shape=[1,1]> : f32[T,1,1]
    %7 = mul(%3, %5) : f32[T,1,2500]
    %8 = max(%2) : f32[T,20,1]
    %10 = sub(%2, %8) : f32[T,20,200]
  }
  return %7, %10
}"""
JOINED = """func joined(%0: f32[T,200], %1: f32[T,{rest}], %2: packed.{name}[128,{columns}]) {{
  %8 = linear {{
    %3 = mul(%1, %1) : f32[T,{rest}]
    %4 = sum(%3) : f32[T,1]
    %5 = div(%0, %4) : f32[T,200]
    %6 = div(%1, %4) : f32[T,{rest}]
    %7 = concat(%5, %6) <axis=0> : f32[T,{columns}]
    %8 = quantized_matmul(%7, %2) : f32[T,128]
  }}
  return %8
}}"""
MANY_EXPERTS = """func routed(%0: f32[T,3,512], %1: f32[T,3], %2: packed.q4_k[2560,512], %3: f32[40,50]) {
  %6 = linear {
    %4 = quantized_expert_matmul(%0, %1, %2) <experts=40, rows=50> : f32[T,3,50]
    %5 = take(%3, %1) : f32[T,3,50]
    %6 = add(%4, %5) : f32[T,3,50]
  }
  return %6
}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "columns", "target", "part", "wanted"),
    [
        ("q5_k", 2048, "h100", "one", {"warp_splits": 4, "splits": 1}),
        ("q4_0", 1536, "rtx3090", "one", {"warp_splits": 4, "splits": 2}),
        # 17 turns leave the last program fewer than the others.
        ("q4_0", 1088, "rtx5090", "one", {"tile_columns": 64, "splits": 3}),
        ("q4_0", 1088, "rtx4090", "few", {"tile_columns": 64, "splits": 3}),
        ("q5_k", 1024, "rtx5090", "few", {"splits": 1}),
        ("q6_k", 512, "h100", "many", {"tile_tokens": 256, "activation_bits": 16}),
    ],
)
def test_every_way_of_sharing_out_a_normed_product_of_joined_rows(
    cpu_artifact, tmp_path, name, columns, target, part, wanted
):
    [function] = parse_module(JOINED.format(name=name, columns=columns, rest=columns - 200)).functions
    jobs = {job.part: job for job in jobs_for(lower(function, 320), cards()[target], activation_bits=8)}
    config = next(each for each in jobs[part].configs if wanted.items() <= each.settings.items())
    chosen = [(jobs["prologue"], jobs["prologue"].configs[0])] * (part != "one") + [(jobs[part], config)]
    with closing(TritonPool(BuildCache())) as triton:
        built = [build(*each, triton) for each in chosen]
    # At the middle scales, some tokens' columns suit fp16 and others' do not.
    rows, scales = {"one": 1, "few": 5, "many": 263}[part], (1.0, 1e-9, 5.5e-4, 2e4, 1e9)
    assert_right_on_card(cpu_artifact, tmp_path, function, built, rows, scales)


CENTRED = """func centred(%0: f32[T,256], %1: packed.q4_k[64,256]) {
  %4 = linear {
    %2 = sum(%0) : f32[T,1]
    %3 = sub(%0, %2) : f32[T,256]
    %4 = quantized_matmul(%3, %1) : f32[T,64]
  }
  return %4
}"""


def test_a_sum_that_is_no_factor_or_an_odd_large_matrix_gives_a_few_tokens_a_launch_for_their_prologue():
    def least_rows(text):
        return next(jobs_for(lower(parse_module(text).functions[0], 320), cards()["rtx4090"])).rows[0]

    scaled = CENTRED.replace("sub(", "div(")
    assert (least_rows(CENTRED), least_rows(scaled)) == (2, 17)
    assert [least_rows(scaled.replace("64", rows)) for rows in ("8192", "8256")] == [17, 2]


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "f16"])
def test_a_matrix_of_any_width_has_a_configuration_for_each_class_of_step(name):
    for records in 5, 17, 43, 71, 229:
        columns = records * max(64, FORMATS[name].span)
        [function] = parse_module(JOINED.format(name=name, columns=columns, rest=columns - 200)).functions
        assert all(job.configs for job in jobs_for(lower(function, 320), cards()["rtx3090"]))


@pytest.mark.slow
def test_rows_that_programs_share_and_a_split_product_with_a_few_of_many_experts(cpu_artifact, tmp_path):
    wide, routed = (parse_module(text).functions[0] for text in (WIDE_ROWS, MANY_EXPERTS))
    [rows], [prologue, one, few, some, _] = (
        jobs_for(lower(each, 320), cards()["h100"]) for each in (wide, routed)
    )
    split = next(config for config in few.configs if config.splits > 1)
    with closing(TritonPool(BuildCache())) as triton:
        for function, count, chosen in (
            (wide, 3, [(rows, rows.configs[0])]),
            (routed, 1, [(one, next(config for config in one.configs if config.splits > 1))]),
            (routed, 3, [(prologue, prologue.configs[0]), (few, split)]),
            (routed, 19, [(prologue, prologue.configs[0]), (some, some.configs[0])]),
        ):
            assert_right_on_card(
                cpu_artifact, tmp_path, function, [build(*each, triton) for each in chosen], count
            )
    assert rows.candidates[rows.configs[0]].grid.third == 3
    results = cpu_results(cpu_artifact, tmp_path, [wide, routed], instruction_sets(wide=True), (1, 7, 300))
    assert "avx512" not in results or results["avx512"] == results["avx2"]

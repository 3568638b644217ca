"""Choosing among candidates, `infc tune`, and its records."""

import json
import re
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

import infc
import support
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.cli import infc as cli
from infc.compiler.backends.base import TimingBudget
from infc.compiler.backends.cpu import backend as cpu_backend
from infc.compiler.backends.cpu import libraries
from infc.compiler.backends.cuda import backend as cuda_backend
from infc.compiler.backends.cuda import cubins
from infc.compiler.backends.cuda.sass import disassemble
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.lowering.kernels import lower
from infc.compiler.tuning import search, timing
from infc.runtime.checks.kernels import KernelCheck, kernel_functions
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.devices.cuda.driver import CudaError
from infc.selftest.fixtures.model_cases import CASES
from infc.simulator.driver import SimulatedDriver
from infc.targets import catalog
from infc.targets.catalog import cards
from infc.targets.cuda.cubin import Loop, read_cubin
from infc.targets.records import TunedDevice, append_record, newest_records, rankings_for, read_records
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.jobs import TuningShape, templates_digest
from infc.templates.triton.jobs import in_compile_order
from infc.templates.triton.launches import jobs_for
from support import measurement

RTX3090 = TunedDevice(title="any name", capability=86, units=82, bandwidth_gb_per_second=936)


def kernels_of(folder):
    artifact = Artifact(folder)
    return [lower(function, artifact.manifest.model.max_context) for function in kernel_functions(artifact)]


@pytest.fixture(scope="module")
def job(cards_artifact):
    return next(
        job
        for kernel in kernels_of(cards_artifact)
        for job in jobs_for(kernel, cards()["rtx3090"])
        if job.part == "few"
    )


def assert_loop_matches_the_disassembly(image):
    listing = disassemble(image)
    loops = [
        listing[listing.index(f"{branch[1]}:") : branch.end()]
        for branch in re.finditer(r"BRA.*`\((\S+)\)", listing)
        if listing.index(f"{branch[1]}:") < branch.start()
    ]
    counted = [
        Loop(len(re.findall(r"/\*[0-9a-f]{4,}\*/", loop)), loop.count(" HMMA"))
        for loop in loops
        if "MMA" in loop and not any("MMA" in inner and inner in loop for inner in set(loops) - {loop})
    ]
    assert read_cubin(image).main_loop == max(counted, key=lambda loop: loop.instructions)


@pytest.mark.parametrize("target", ["rtx3090", "rtx5090"])
def test_a_cubins_main_loop_is_the_one_that_nvdisasm_shows(cards_artifact, target):
    [file] = cards_artifact.glob(f"kernels/{target}/attention_*_prompts.cubin")
    assert_loop_matches_the_disassembly(file.read_bytes())


@pytest.mark.parametrize(
    ("figures", "candidates", "winner", "compiled"),
    [
        ([{}, {"instructions": 1}], 1, 0, 1),
        ([{"instructions": 5000}, {}], 2, 1, 2),
        ([{"registers": 255, "instructions": 5000}, {"stack": 8}, {"shared": 102_000}, {}], 2, 3, 4),
    ],
)
def test_cubins_decide_and_those_that_spill_or_overflow_do_not_count(
    job, monkeypatch, figures, candidates, winner, compiled
):
    with closing(TritonPool(BuildCache())) as triton:
        real, order, asked = cubins.build(job, job.configs[0], triton), in_compile_order(job.configs), []

    def build(job, config, triton):
        asked.append(config)
        own = {"instructions": 100, "registers": 64, "stack": 0, "shared": 9000} | figures[
            order.index(config)
        ]
        cubin = replace(
            real.cubin,
            registers=own["registers"],
            stack_bytes=own["stack"],
            main_loop=Loop(own["instructions"], 0),
        )
        return replace(
            real,
            cubin=cubin,
            candidate=job.candidates[config],
            compiled=replace(real.compiled, shared_bytes=own["shared"]),
        )

    monkeypatch.setattr(cubins, "build", build)
    assert cubins.choose_launch(job, None, candidates).candidate.config == order[winner]
    assert asked == order[:compiled]


def test_records_merge_in_any_order_and_hold_for_cards_with_the_same_figures(tmp_path):
    old, new = (
        measurement(device=RTX3090, templates=str(year), time=datetime(year, 1, 1, tzinfo=UTC))
        for year in (2025, 2026)
    )
    simulated = measurement(device=RTX3090.model_copy(update={"simulated": True}), job="other")
    lines = [each.model_dump_json().encode("utf-8-sig") for each in (new, simulated)]
    (file := tmp_path / "joined.jsonl").write_bytes(b"\r\n\r\n".join(lines))
    append_record(file, old)
    for records in list(read_records(file)), [old, simulated, new]:
        assert newest_records(records)["job"] == new
        assert rankings_for(records, cards()["rtx3090"]) == {"job": new.ranking}
        assert rankings_for(records, cards()["rtx3060"]) == rankings_for(records, None) == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (measurement().model_dump_json()[:-9], "Line 2 of .*not one JSON object"),
        ('{"version": 2}', "version 2.*Upgrade infc"),
        ('{"prompt": "a"}', "Line 2 of .*job: Field required"),
        ("[" * 100_000, "not one JSON object"),
    ],
    ids=range(4),
)
def test_a_bad_record_is_named(tmp_path, line, message):
    (file := tmp_path / "tuning.jsonl").write_text(f"{measurement().model_dump_json()}\n{line}")
    with pytest.raises(infc.InfcError, match=message):
        infc.compile("model", "cpu", tmp_path / "out", tuning=file)


@pytest.mark.parametrize(
    ("seconds", "noise", "wins"), [(0.9, 0.01, True), (0.99, 0, False), (0.9, 0.08, False)]
)
def test_a_challenger_has_to_beat_the_estimate_by_more_than_noise(seconds, noise, wins):
    record = measurement(
        estimate={"a": 1},
        timings=[
            {"config": {"a": 1}, "seconds": 1},
            {"config": {"a": 2}, "seconds": seconds, "noise": noise},
        ],
    )
    assert record.ranked()[0].config == {"a": 1 + wins}


def test_a_shipped_record_picks_a_cards_kernel_and_inspect_says_so(
    job, cards_artifact, tmp_path, monkeypatch
):
    other = next(config for config in job.configs if config.stages != job.configs[0].stages)
    timings = [{"config": {"tile_rows": 7}, "seconds": 1}, {"config": other.settings, "seconds": 2}]
    record = measurement(job=job.name, device=RTX3090, timings=timings, templates=templates_digest("triton"))
    with closing(TritonPool(BuildCache())) as triton:
        stale = cubins.choose_launch(job, triton, 1, record.ranking.model_copy(update={"templates": "older"}))
        assert (stale.candidate.config, stale.is_measured) == (other, False)
    append_record(tmp_path / "rtx3090.jsonl", record)
    monkeypatch.setattr(catalog, "FOLDER", tmp_path)
    model = CASES[0].write_config(tmp_path / "model")
    built = infc.compile(
        model, "rtx3090:9GB,rtx5090", tmp_path / "out", quant="q5_k", kv="fp8", weights="random", candidates=1
    )
    stages = json.loads(CliRunner().invoke(cli, ["inspect", str(built), "--json"]).stdout)["stages"]
    assert [
        (stage["target"], kernel["name"], kernel["config"])
        for stage in stages
        for kernel in stage["kernels"]
        if kernel["tuned"] == "measured"
    ] == [("rtx3090", job.name, other.settings)]


@pytest.mark.slow
def test_no_cpu_configuration_changes_a_bit(deep_checkpoint, tmp_path):
    """The builds differ in every setting of every job, on dense and quantised weights."""
    answers = []
    for quant in "f16", "q8_0":
        usual = support.compile_for_here(deep_checkpoint, "cpu", tmp_path / "usual", quant=quant)
        for job in (job for kernel in kernels_of(usual) for job in cpu_jobs_for(kernel)):
            timings = [{"config": job.configs[-1].settings, "seconds": 1}]
            append_record(tmp_path / "tuning.jsonl", measurement(job=job.name, timings=timings))
        tuned = support.compile_for_here(
            deep_checkpoint, "cpu", tmp_path / "tuned", quant=quant, tuning=tmp_path / "tuning.jsonl"
        )
        before, after = (Artifact(each).manifest.cpu.kernels for each in (usual, tuned))
        assert all(
            after[name].tuned == "measured" and after[name].config != each.config
            for name, each in before.items()
            if each.config
        )
        for artifact in usual, tuned:
            with infc.Engine(artifact) as engine:
                answers.append(support.answers(support.together(engine, support.MIXED)))
        assert answers[-1] == answers[-2]


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Runs the command in this process, briefly."""
    monkeypatch.setattr(cpu_backend, "last_level_cache_bytes", lambda: 1 << 14)
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)

    def run(artifact, *arguments):
        return CliRunner().invoke(
            cli,
            ["tune", str(artifact), "-o", str(tmp_path / "tuning.jsonl"), "--candidates", "2", *arguments],
        )

    return run


def head_of(artifact):
    return Artifact(artifact).manifest.program.head.calls[0].kernel


def test_an_interrupted_tuning_resumes_and_keeps_the_fastest(cpu_artifact, tune, tmp_path, monkeypatch):
    def seconds(watch, kernel):
        """The real kernel runs, and the clock is made up: the second variant always wins."""
        real(watch, kernel)
        if len(list(read_records(tmp_path / "tuning.jsonl"))) == stop_after:
            raise KeyboardInterrupt
        return 1.0 if kernel == "variant1" else 2.0

    real, stop_after, head = timing.KernelTimer.seconds, 1, head_of(cpu_artifact)
    monkeypatch.setattr(timing.KernelTimer, "seconds", seconds)
    jobs = "--only", f"{head}_few", "--only", f"{head}_some"
    assert tune(cpu_artifact, *jobs).exit_code == 130
    stop_after = None
    done = tune(cpu_artifact, *jobs)
    assert (
        done.exit_code == 0
        and done.stdout.count("(from the file)") == 1
        and "takes 2.00 times" in done.stdout
    )
    records = list(read_records(tmp_path / "tuning.jsonl"))
    assert [record.job for record in records] == [f"{head}_few", f"{head}_some"]
    assert all(record.ranked()[0].config != record.estimate for record in records)
    assert "matches none of the jobs" in tune(cpu_artifact, "--only", "nothing").stderr


def test_a_candidate_with_wrong_numbers_is_recorded_and_never_timed(
    cpu_artifact, tune, tmp_path, monkeypatch
):
    def render(kernels, real=libraries.render_library):
        return real(kernels).replace("const int tiles = tiling.task_rows / 8,", "const int tiles = 4,")

    monkeypatch.setattr(libraries, "render_library", render)
    done = tune(cpu_artifact, "--only", f"{head_of(cpu_artifact)}_many", "--candidates", "4")
    [record] = read_records(tmp_path / "tuning.jsonl")
    assert done.exit_code == 1 and "WRONG" in done.stdout
    assert {config["task_rows"] for config in record.wrong} == {64}
    assert {each.config["task_rows"] for each in record.timings} == {32}


def test_timed_calls_take_turns_through_more_weights_than_the_cache_holds(cpu_artifact):
    artifact = Artifact(cpu_artifact)
    [head] = [each for each in kernel_functions(artifact) if each.name == head_of(cpu_artifact)]
    step = timing.step_for(TuningShape(decodes=1), 160, 300)
    with (
        closing(CpuDevice(artifact, 1)) as device,
        timing.KernelTimer(head, step, device, TimingBudget(1, 1, 1 << 20)) as watch,
    ):
        inputs = [watch.arguments[value].data for value in watch.function.parameters]
        distinct = [len({call[index] for call in watch._calls}) for index in range(len(inputs))]
        assert sum(count * data.nbytes for count, data in zip(distinct, inputs, strict=True)) > 1 << 20
        assert distinct[0] == 1 and watch.seconds(head.name) > 0


@pytest.mark.slow
def test_tuning_rehearses_on_a_simulated_card_and_goes_on_after_a_fault(
    tune, job, cards_artifact, tmp_path, monkeypatch, caplog
):
    def run(trial, variant, real=KernelCheck.run):
        if variant == "alone1":
            raise CudaError("CUDA_ERROR_ILLEGAL_ADDRESS", "planted.")
        return real(trial, variant)

    model = CASES[0].write_config(tmp_path / "model")
    options = {"quant": "q5_k", "kv": "fp8", "weights": "random", "candidates": 1}
    artifact = infc.compile(model, "rtx3090", tmp_path / "out", **options)
    arguments = "--device", "simulated", "--only", job.name, "--only", "attention*tokens", "--only", "_rows"
    with monkeypatch.context() as patch:
        patch.setattr(search.KernelCheck, "run", run)
        assert "run the command again" in tune(artifact, *arguments).stderr
    assert "say nothing about any GPU" in tune(artifact, *arguments).stdout
    faulted, matmul, rows, attention = read_records(tmp_path / "tuning.jsonl")
    assert (
        not faulted.timings
        and len(faulted.wrong) == 1
        and matmul.wrong == faulted.wrong
        and not attention.wrong
    )
    assert all(len(record.timings) > 1 for record in (matmul, rows, attention))
    built = Artifact(
        infc.compile(model, "rtx3090", tmp_path / "out", tuning=tmp_path / "tuning.jsonl", **options)
    )
    assert {launch.tuned for launch in built.manifest.cards["rtx3090"].launches} == {"estimated"}
    assert "No record in --tuning" in caplog.text


@pytest.mark.slow
def test_a_launch_that_writes_nothing_is_blamed_and_the_one_beside_it_is_not(
    tune, job, tmp_path, monkeypatch
):
    """Past a few tokens, the matmul reads what the prologue's launch left in scratch memory."""
    parts = {each.part: each for each in jobs_for(job.kernel, job.card)}
    prologue, job = parts["prologue"], parts["some"]
    model = CASES[0].write_config(tmp_path / "model")
    artifact = infc.compile(
        model, "rtx3090", tmp_path / "out", quant="q5_k", kv="fp8", weights="random", candidates=1
    )

    def launch(driver, function, grid, threads, *rest, real=SimulatedDriver.launch):
        if (names[function], threads) != (prologue.name, 32 * idle["warps"]):
            real(driver, function, grid, threads, *rest)

    def get_function(driver, module, name, real=SimulatedDriver.get_function):
        names[function := real(driver, module, name)] = name
        return function

    def last_record(job, *more):
        done = tune(artifact, "--device", "simulated", "--only", job.name, *more)
        return done.exit_code, list(read_records(tmp_path / "tuning.jsonl"))[-1]

    names, idle = {}, prologue.configs[0].settings
    monkeypatch.setattr(SimulatedDriver, "launch", launch)
    monkeypatch.setattr(SimulatedDriver, "get_function", get_function)
    monkeypatch.setattr(cuda_backend, "DEFAULT_CANDIDATES", 1)
    status, record = last_record(job, "--candidates", "1")
    assert (status, record.timings, record.wrong) == (1, (), ())
    status, record = last_record(prologue)
    assert (status, record.wrong) == (1, (idle,)) and record.timings
    status, record = last_record(job, "--candidates", "1")
    assert (status, record.wrong) == (0, ()) and record.timings
    idle = in_compile_order(prologue.configs)[1].settings
    assert last_record(prologue, "--again")[1].wrong == (idle,)

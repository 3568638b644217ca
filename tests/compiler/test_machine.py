"""What the planner knows of the machine, and its choice between joined cards and a pipeline."""

import json
from dataclasses import replace

import pytest

import infc
from harness.model_shapes import SHAPES
from infc.artifact.schema.stages import HostMachine
from infc.compiler import machine
from infc.compiler.build import Build
from infc.compiler.machine import describe_machine
from infc.compiler.options import CompileOptions
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.shards import ShardPlanner
from infc.compiler.programs import trace_programs
from infc.runtime.devices.cuda.platform import CudaPlatform
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import cards, parse_targets, target_flag
from infc.targets.experts import ExpertSizes
from infc.utils.sizes import GB


@pytest.mark.parametrize(
    ("written", "rate"),
    [("pcie4x16", 25), ("PCIe 3.0 x8", 6.25), ("Gen5 x16", 50), ("4x4", 6.25), (" 12 GB/s ", 12), (9.5, 9.5)],
)
def test_a_bus_is_a_link_or_a_rate(written, rate):
    found = describe_machine((), False, bus=written)
    assert (found["bus_gb_per_second"], found["origins"]) == (rate, {"bus_gb_per_second": "stated"})


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("bus", "pcie4x3"),
        ("bus", "0"),
        ("ram_bandwidth", "3200MHz"),
        ("ram_bandwidth", "1,5"),
        ("cpu_cores", 0),
    ],
)
def test_a_figure_that_cannot_be_read_is_refused_by_its_flag(flag, value):
    with pytest.raises(infc.InfcError, match="--" + flag.replace("_", "-")):
        describe_machine((), False, **{flag: value})


def test_auto_measures_once_and_what_is_stated_overrides_that(monkeypatch, tmp_path):
    monkeypatch.setenv("INFC_CACHE", str(tmp_path))
    rates = iter([83.4e9, 1e9])
    monkeypatch.setattr(machine, "ram_bytes_per_second", rates.__next__)
    monkeypatch.setattr(machine, "local_bus_bytes_per_second", lambda: 6.14e9)
    first, second = (describe_machine(parse_targets("rtx3090"), True, cpu_cores=3) for _ in range(2))
    assert first == second and list(first.values())[:3] == [3, 83, 6.1]
    assert first["origins"] == {
        "cores": "stated",
        "ram_gb_per_second": "measured",
        "bus_gb_per_second": "measured",
    }


def test_the_bus_is_timed_by_copies_that_leave_nothing_behind():
    driver = SimulatedDriver([simulated_card(cards()["rtx3090"])] * 2)
    assert CudaPlatform(lambda: driver).bus_bytes_per_second() > 0
    assert driver.counters.bytes_to_device == 2 * 8 * (32 << 20) and driver.is_idle


def test_a_narrower_bus_or_a_faster_cpu_leaves_longer_prompts_to_the_cpu():
    sizes, usual = ExpertSizes(100 * GB, 180 * 10**9, 1 / 16, GB, 100), HostMachine()
    # Half of them cross the bus in 2.7 s, in which 8 cores do a quarter of the choices of 535 tokens.
    assert sizes.streaming_seconds(50 * GB, usual) == pytest.approx(50 * GB / 20e9)
    assert sizes.break_even(50 * GB, usual) == 513
    assert sizes.break_even(50 * GB, HostMachine(cores=4)) == 268
    assert sizes.break_even(50 * GB, HostMachine(cores=4, bus_gb_per_second=12.5)) == 428


@pytest.mark.parametrize(
    ("spelled", "flag"), [("3090 + RTX 3090:20GB , cpu", "rtx3090+rtx3090:20GB,cpu"), ("CPU+cpu", "cpu+cpu")]
)
def test_a_plus_joins_devices_and_a_comma_parts_stages(spelled, flag):
    assert target_flag(parse_targets(spelled)) == flag


@pytest.mark.parametrize(
    ("spelled", "phrase"),
    [
        ("rtx4090+cpu", "use a comma"),
        ("rtx4090+", "two named"),
        ("auto+cpu", "two named"),
        ("cpu+" * 8 + "cpu", "up to 8"),
    ],
)
def test_what_cannot_be_joined_is_refused(spelled, phrase):
    with pytest.raises(infc.InfcError, match=phrase):
        parse_targets(spelled)


def test_a_target_file_may_have_a_plus_in_its_name(tmp_path):
    (file := tmp_path / "a+b.toml").write_bytes((infc.targets.catalog.FOLDER / "rtx3090.toml").read_bytes())
    assert [(each.name, each.rank) for each in parse_targets(f"{file}:20GB")] == [("ab", 0)]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """For 8 layers of a dense 27B in q4_k."""
    folder, shape = tmp_path_factory.mktemp("shape"), SHAPES["qwen3.5-27b"]
    (folder / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 8}))
    build = Build(folder, "cpu", quant="q4_k", weights="random", max_context=32768)
    planner = ShardPlanner(traced := trace_programs(build.inputs, None)["model"], None)

    def placed(target, may_join=False, **figures):
        targets, options = parse_targets(target), CompileOptions(max_context=32768, machine=figures)
        scratch = {each.name: 0 for each in targets}
        return planner.place(
            PlacementProblem({"model": traced.program}, targets, replace(options, may_join=may_join), scratch)
        )

    return placed


def weight_shares(placed):
    sizes = [each.program.weight_bytes(0, 8) for each in placed.shards.values()]
    return [size / sum(sizes) for size in sizes]


@pytest.mark.slow
def test_a_faster_card_gets_more_unless_its_memory_lacks_the_room(place):
    # Their memories deliver 1,008 and 1,792 GB/s.
    assert weight_shares(place("rtx4090+rtx5090"))[0] == pytest.approx(1008 / 2800, abs=0.03)
    assert weight_shares(place("rtx4090:6GB+rtx5090:3GB"))[0] > 0.5


@pytest.mark.slow
def test_auto_joins_like_cards_on_a_wide_bus_and_says_why(place):
    wide, narrow = (place("rtx3090,rtx3090", True, bus_gb_per_second=rate) for rate in (25, 0.8))
    assert [each.rank for each in wide.programs["model"].stages] == [0, 1]
    assert wide.planning.reason.startswith("The cards are joined for tensor parallel on a bus of 25 GB/s")
    assert [each.rank for each in narrow.programs["model"].stages] == [0, 0] and not narrow.shards
    assert "form a pipeline" in narrow.planning.reason and "on a bus of 0.8 GB/s" in narrow.planning.reason
    assert not place("rtx3090,rtx3090").planning.reason

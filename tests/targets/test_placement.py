import itertools
import re

import hypothesis
import hypothesis.strategies as st
import pytest

import infc
from infc.artifact.schema.caches import CacheSpec
from infc.artifact.schema.program import Block, BufferSpec, KernelCall, ModelInfo, Program, WeightSpec
from infc.compiler.options import CompileOptions
from infc.compiler.planning.memory import PlacementProblem
from infc.compiler.planning.stages import plan_stages
from infc.errors import InfcError
from infc.targets.catalog import parse_targets
from infc.targets.memory import PoolSizer
from infc.utils.sizes import GB


def program(layers, quant="f16", kv="f16", vocabulary=4096):
    """Each layer is its f16 weights in eighths of a GB and its KV heads, which take 512 bytes a token in f16."""

    def block(*arguments, kind="layer"):
        return Block(
            kind=kind,
            calls=(KernelCall(kernel="kernel", arguments=(*arguments, "buffer:stream")),),
            outputs=(),
        )

    weights = {f"w{index}": (4096 * eighths, 16384) for index, (eighths, _) in enumerate(layers)}
    return Program(
        task="generate",
        model=ModelInfo(
            name="", architecture="", vocabulary=4096, max_context=0, stop_tokens=(), special_tokens={}
        ),
        blocks=(
            block("weight:tied", kind="embedding"),
            *(block(f"weight:w{index}", f"cache:c{index}") for index in range(len(layers))),
            block("weight:tied", kind="head"),
        ),
        outputs={},
        weights={
            name: WeightSpec(format=quant, shape=shape, file=None)
            for name, shape in (weights | {"tied": (vocabulary, 16384)}).items()
        },
        buffers={"stream": BufferSpec(axis="tokens", row_bytes=65536)},
        caches={
            f"c{index}": CacheSpec(format=kv, heads=heads, width=256)
            for index, (_, heads) in enumerate(layers)
        },
        stages=(),
    )


def place(model, target, context=4096, draft=None, scratch=0, **options):
    slots, info = parse_targets(target), model.model.model_copy(update={"max_context": context})
    programs = {"model": model.model_copy(update={"model": info})}
    if draft:
        programs["draft"] = draft.model_copy(update={"task": "draft"})
    problem = PlacementProblem(
        programs, slots, CompileOptions(**options), {slot.name: scratch for slot in slots}
    )
    return plan_stages(problem)[0]["model"]


def plan(model, target, context=4096, **options):
    return place(model, target, options.get("max_context", context), **options).stages


def counts(stages):
    return tuple(end - first for first, end in (stage.layers for stage in stages))


def tokens(stages):
    return min(stage.kv_tokens for stage in stages)


@pytest.mark.parametrize(
    ("target", "eighths", "optimize", "expected"),
    [
        ("cpu,cpu", 8, "speed", (20, 20)),
        ("rtx3090,rtx3090", 4, "speed", (20, 20)),
        # 1,008 and 1,792 GB/s: 14.4 of 40 layers would take as long as the rest.
        ("rtx4090,rtx5090", 4, "speed", (14, 26)),
        # 22.5 and 30.4 GB are left beside the reserve, the buffer and the embedding: 40 layers in that ratio.
        ("rtx4090,rtx5090", 4, "context", (17, 23)),
        # The 5090 would take 26 layers, and has 30.35 GB for them. With its KV, each takes 1.266 GB.
        ("rtx4090,rtx5090", 10, "speed", (17, 23)),
        ("rtx3060,rtx5090", 4, "speed", (1, 39)),
        ("rtx4090,cpu", 8, "speed", (22, 18)),
        ("rtx4090,cpu", 1, "speed", (39, 1)),
    ],
)
def test_layers_go_where_the_speed_and_the_memory_are(target, eighths, optimize, expected):
    assert counts(plan(program([(eighths, 8)] * 40), target, optimize=optimize)) == expected


def test_the_head_counts_for_time():
    # The head is as large as four layers.
    assert counts(plan(program([(1, 1)] * 12, vocabulary=4 * 4096), "cpu,cpu")) == (8, 4)


def test_kv_capacity_is_what_the_weights_buffers_scratch_draft_and_reserve_leave():
    model, draft = program([(8, 8)] * 10), program([(2, 8)] * 2)
    # Each program has one buffer and a step table.
    reserve, weights, buffers = (0.75 + 0.02 * 24) * GB, (10.125 + 0.625) * GB, 2 * (GB / 8 + 10 * 2**20)
    expected = (24 * GB - reserve - weights - buffers - GB / 4) / (12 * 4096)
    assert tokens(plan(model, "rtx4090", draft=draft, scratch=GB // 4)) == pytest.approx(expected, rel=1e-3)


def test_speed_gives_way_to_a_stated_context():
    model = program([(8, 8)] * 40)
    assert counts(plan(model, "rtx4090,rtx5090")) == (14, 26)
    stages = plan(model, "rtx4090,rtx5090", max_context=70_000)
    assert counts(stages) == (17, 23) and tokens(stages) >= 70_000


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 8)), min_size=3, max_size=7),
    st.lists(st.sampled_from(["rtx3060", "rtx4090:14GB", "rtx5090", "cpu:13GB"]), min_size=2, max_size=3),
    st.booleans(),
)
def test_for_context_no_hand_made_split_holds_more_tokens(layers, targets, with_draft):
    def held(**options):
        try:
            return tokens(plan(program(layers), ",".join(targets), draft=draft, **options))
        except InfcError:
            return 0

    draft = program([(4, 2)]) if with_draft else None
    splits = (
        each for each in itertools.product(range(1, 7), repeat=len(targets)) if sum(each) == len(layers)
    )
    assert held(optimize="context") == max(held(split=split) for split in splits)


@pytest.mark.parametrize(
    ("eighths", "context", "expected"),
    [
        (4, 24_000, r"--quant q8_0, or with --kv fp8, or with --max-context \d+\."),
        (12, 4096, r"--quant q5_k\."),
        (12, 60_000, r"--quant q4_k --kv fp8\."),
        (14, 200_000, r"--quant q4_k --kv fp8 --max-context \d+\."),
    ],
)
def test_every_way_that_a_refusal_offers_does_fit(eighths, context, expected):
    layers = [(eighths, 8)] * 40
    with pytest.raises(InfcError, match=f"It would fit with (?:{expected})") as refusal:
        plan(program(layers), "rtx4090", max_context=context)
    for way in str(refusal.value).rpartition("fit with ")[2].rstrip(".").split(", or with "):
        flags = dict(re.findall(r"--(\S+) (\S+)", way))
        model = program(layers, flags.get("quant", "f16"), flags.get("kv", "f16"))
        assert plan(model, "rtx4090", max_context=int(flags.get("max-context", context)))


@pytest.mark.parametrize(
    ("target", "split", "message"),
    [
        (
            "rtx4090",
            None,
            r"by 17.6 GB.\n  rtx4090, with layers 0 to 39, needs 40.4 GB, and has room for 22.8 GB",
        ),
        ("rtx3060", None, r"It would fit with --quant q3_k\."),
        (
            "rtx3060:6GB",
            None,
            r"No --quant, --kv or --max-context would fit.*q2_k.*6.6 GB.*--target rtx3060:6GB,cpu",
        ),
        ("rtx3060:4GB,rtx3060:2.5GB", None, r"--target rtx3060:4GB,rtx3060:2\.5GB,cpu"),
        ("rtx4090,h100", (30, 10), r"layers 0 to 29[^!]*fit with no --split"),
        ("h100,h100", (30, 11), "40 in all"),
        ("h100,h100", (40, 0), "at least 1 each"),
        (",".join(["cpu"] * 41), None, "Use fewer targets"),
    ],
)
def test_an_impossible_placement_gives_the_numbers(target, split, message):
    with pytest.raises(InfcError, match=message):
        plan(program([(8, 8)] * 40), target, split=split)


def test_advice_counts_on_smaller_position_tables_for_a_shorter_context():
    def with_table(context):
        model = program([(4, 8)] * 40)
        table = WeightSpec(format="table", shape=(context, 256), file="weights/constants.safetensors")
        embedding = Block(
            kind="embedding",
            calls=(KernelCall(kernel="kernel", arguments=("weight:tied", "weight:table")),),
            outputs=(),
        )
        return model.model_copy(
            update={"blocks": (embedding, *model.blocks[1:]), "weights": model.weights | {"table": table}}
        )

    with pytest.raises(InfcError, match=r"fit with --max-context \d+") as refusal:
        plan(with_table(1 << 23), "rtx4090", max_context=1 << 23)
    offered = int(re.findall(r"\d+", str(refusal.value))[-1])
    assert offered <= tokens(plan(with_table(offered), "rtx4090", max_context=offered)) < 1.02 * offered


def test_context_cannot_be_optimised_beside_a_cpu_of_unknown_size():
    with pytest.raises(InfcError, match="as in cpu:64GB"):
        infc.compile("model", "rtx4090,cpu", optimize="context")


def test_a_context_that_was_not_asked_for_gets_a_notice_in_place_of_a_refusal(caplog):
    assert 1024 < tokens(plan(program([(4, 8)] * 40), "rtx4090", context=131072)) < 131072
    assert "of the model's context of 131,072" in caplog.text


def test_states_take_half_of_the_caches_memory_unless_the_context_needs_it():
    # 4 GB of weights, 32 KB a token and 64 MB a state, on a card that has 24 - 1.23 - 4.125 - 0.125 = 18.5 GB left.
    dense = program([(8, 16)] * 4)
    layers = [
        layer.model_copy(
            update={"calls": (*layer.calls, KernelCall(kernel="kernel", arguments=(f"cache:s{index}",)))}
        )
        for index, layer in enumerate(dense.layers)
    ]
    states = {
        f"s{index}": CacheSpec(kind="state", format="f32", heads=256, width=16384) for index in range(4)
    }
    hybrid = dense.model_copy(
        update={"blocks": (dense.blocks[0], *layers, dense.head), "caches": dense.caches | states}
    )

    def pools(**options):
        placed = place(hybrid, "rtx4090", 1 << 20, **options)
        counts = PoolSizer(placed).counts(placed.stages[0].kv_tokens // 16)
        return counts["pages"] * 512 / 2**20, counts["state"] * 64 / 2**10

    assert pools() == pytest.approx((9.25, 9.25), abs=0.1)
    assert pools(max_context=450_000) == pytest.approx((14.8, 3.7), abs=0.1)
    with pytest.raises(InfcError, match="does not fit"):
        pools(max_context=600_000)

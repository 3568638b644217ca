"""Branches, barriers, and what the lanes of a warp do together."""

from infc.simulator.instructions.builder import MicroOpBuilder, MicroOpKind, lowers, vector
from infc.simulator.instructions.integers import EQUAL, GREATER, LESS
from infc.simulator.instructions.memory import ATOMICS
from infc.simulator.instructions.types import PREDICATE
from infc.simulator.ptx import Label, Operand


@lowers("bra")
def _branch(b: MicroOpBuilder) -> None:
    b.take("uni")
    [label] = b.operands
    assert isinstance(label, Label)
    # Its parameter counts instructions until every one has been lowered.
    b.emit("nothing", [], p=[b.kernel.target_of(label)], kind=MicroOpKind.BRANCH)


@lowers("brx")
def _indirect_branch(b: MicroOpBuilder) -> None:
    b.require("idx")
    b.take("uni")
    index, table = b.operands
    for number, label in enumerate(b.kernel.branch_tables[str(table)]):
        with b.only_where(b.value("compare_u", b.word(index), number, p=[EQUAL])):
            b.emit("nothing", [], p=[b.kernel.target_of(label)], kind=MicroOpKind.BRANCH)
    b.effect("trap")


@lowers("ret", "exit")
def _exit(b: MicroOpBuilder) -> None:
    b.take("uni")
    b.emit("nothing", [], kind=MicroOpKind.EXIT)


def _members(b: MicroOpBuilder, operand: Operand) -> int:
    b.require("sync")
    b.converge(members := b.word(operand))
    return members


@lowers("bar", "barrier")
def _barrier(b: MicroOpBuilder) -> None:
    if b.take("warp"):
        [members] = b.operands
        _members(b, members)
        b.emit("nothing", [])
        return
    b.take("cta")
    b.take("aligned")
    b.converge()
    how = b.require("sync", "arrive", "red")
    _, *place, vote = b.operands if how == "red" else [0, *b.operands, 0]
    number, threads = place if len(place) == 2 else [*place, 0]
    inputs = b.word(number), b.word(threads), b.word(vote, PREDICATE)
    b.emit("barrier", [], *inputs, p=[how != "arrive"], kind=MicroOpKind.BARRIER)
    if how == "red":
        function, (votes, voters) = b.require("popc", "and", "or"), b.pair("barrier_votes")
        b.require("u32" if function == "popc" else "pred")
        if function == "popc":
            b.result([votes], 32)
        else:
            other, relation = (voters, EQUAL) if function == "and" else (0, GREATER)
            b.result([b.value("compare_u", votes, other, p=[relation])], 1)


@lowers("shfl")
def _shuffle(b: MicroOpBuilder) -> None:
    modes = "up", "down", "bfly", "idx"
    b.require("b32")
    targets, source, by, limits, members = b.operands
    _members(b, members)
    inputs, (value, in_range) = [b.word(each) for each in (source, by, limits)], [*vector(targets), "_"][:2]
    outputs = *b.target(value, 32), *b.target(in_range, 1)
    b.emit("shuffle", outputs, *inputs, p=[modes.index(b.require(*modes))])


@lowers("vote")
def _vote(b: MicroOpBuilder) -> None:
    mode, (_, predicate, operand) = b.require("all", "any", "uni", "ballot"), b.operands
    b.require("b32" if mode == "ballot" else "pred")
    members = _members(b, operand)
    votes = b.value("ballot", b.word(predicate, PREDICATE), members)
    if mode == "ballot":
        b.result([votes], 32)
        return
    some = b.value("compare_u", votes, 0, p=[LESS | GREATER])
    every = b.value("compare_u", votes, b.value("ballot", 1, members), p=[EQUAL])
    b.result([some if mode == "any" else every if mode == "all" else b.value("select", every, 1, some)], 1)


@lowers("match")
def _match(b: MicroOpBuilder) -> None:
    mode, kind, (targets, source, operand) = b.require("any", "all"), b.take_type("b32 b64"), b.operands
    members = _members(b, operand)
    same = b.value("match", *b.widened(b.read(source, kind), False), members)
    if mode == "any":
        b.result([same], 32)
        return
    every = b.value("compare_u", same, b.value("ballot", 1, members), p=[EQUAL])
    lanes, predicate = [*vector(targets), "_"][:2]
    b.emit("select", b.target(lanes, 32), same, 0, every)
    b.emit("mov", b.target(predicate, 1), every)


@lowers("redux")
def _reduce(b: MicroOpBuilder) -> None:
    kind, (_, source, members) = b.take_type("u32 s32 b32 f32"), b.operands
    lanes, value = _members(b, members), b.word(source)
    function = ATOMICS.index(b.require(*(ATOMICS[1:3] if kind.is_float else ATOMICS[:6])))
    p = [4, 0, function, kind.code]
    if kind.is_float:
        value = b.value("mov", value, bits=31) if b.take("abs") else value
        p = [4, 0, len(ATOMICS) + function, kind.code, bool(b.take("NaN"))]
    b.result([b.value("reduce", value, lanes, p=p)], 32)


@lowers("elect")
def _elect(b: MicroOpBuilder) -> None:
    targets, members = b.operands
    present = b.value("ballot", 1, _members(b, members))
    leader, (lane, chosen) = b.value("clz", b.value("brev", present)), vector(targets)
    b.emit("mov", b.target(lane, 32), leader)
    b.emit("compare_u", b.target(chosen, 1), leader, b.word("%laneid"), p=[EQUAL])


@lowers("activemask")
def _active_mask(b: MicroOpBuilder) -> None:
    b.require("b32")
    b.result([b.value("active_lanes")], 32)


@lowers("griddepcontrol")
def _launch_order(b: MicroOpBuilder) -> None:
    waits = b.require("wait", "launch_dependents") == "wait"
    b.effect("wait_for_launch" if waits else "nothing")


@lowers("nanosleep")
def _sleep(b: MicroOpBuilder) -> None:
    b.require("u32")
    [time] = b.operands
    b.effect("sleep", b.word(time))


@lowers("trap")
def _trap(b: MicroOpBuilder) -> None:
    b.effect("trap")

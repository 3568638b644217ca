"""What a model's code may do within a token's row, against PyTorch."""

from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import support
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, Step
from infc.compiler.frontend.builder import TracedTensor
from infc.compiler.frontend.torch.recorder import RealLiterals, TorchRecorder
from infc.compiler.lowering.kernels import lower
from infc.ir.evaluator import Evaluator
from infc.ir.graph import TOKENS, Function, Module, Op, Type, Value
from infc.ir.ops.base import OPS
from infc.ir.verifier import verify
from infc.passes.fuse_rows import fuse_rows
from infc.passes.rewrite import backward_slice
from infc.passes.simplify import canonicalize
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from infc.templates.expressions import Address, Apply, Constant, Load, Sum

WIDTH, TRACED, ROWS = 64, 101, 11


def heads(x):
    return x.unflatten(-1, (4, 16))


def interleaved(x):
    return torch.stack((-heads(x)[..., 1::2], heads(x)[..., ::2].exp()), -1).flatten(-3)


def rotated_as_complex(x):
    turn = torch.polar(torch.ones_like(x[..., :8]), x[..., :8])
    pairs = torch.view_as_complex(x.reshape(1, -1, 4, 8, 2))
    return torch.view_as_real(pairs * turn[:, :, None]).flatten(2)


def written_through_views(x):
    y = x + 1
    earlier = y[..., 4:12]
    y[..., :8].mul_(2)
    heads(y)[:, :, 2] = earlier.repeat(1, 1, 2)
    y[..., 1::9] = 0.5
    return y


def filled_part_by_part(x):
    y = x.new_empty(1, x.shape[1], 4, 16)
    y[..., :10].copy_(heads(x)[..., 6:])
    y[..., 10:] = x[:, :, None, :6].tanh()
    return y.flatten(2)


def best_groups(x):
    scores = x.view(-1, 8, 8).topk(2)[0].sum(-1)
    mask = torch.zeros_like(scores).scatter_(1, scores.topk(3)[1], 1)
    return x.masked_fill(~mask[..., None].expand(-1, 8, 8).reshape(1, -1, WIDTH).bool(), -1)


def scattered_values(x):
    values, indices = x[0].topk(5)
    return torch.full_like(x[0], -torch.inf).scatter(1, indices, values * 2).sigmoid()[None]


def mixed_streams(x):
    mixing = x[..., :16].unflatten(-1, (4, 4)).softmax(-1)
    return (mixing @ heads(x) + heads(x).mean(-2, keepdim=True) * heads(x).amax(-2, keepdim=True)).flatten(2)


def by_position(x):
    positions = torch.arange(x.shape[1], device=x.device)[:, None]
    return x * torch.log1p(torch.floor((positions + 1) / 4)) + positions % 3


FORWARDS = {
    "interleaved": interleaved,
    "complex": rotated_as_complex,
    "transposed": lambda x: heads(x * x).transpose(2, 3).flatten(2),
    "flipped and rolled": lambda x: heads(x).flip(2).roll(3, -1).flatten(2),
    "repeated": lambda x: x[..., :8].repeat_interleave(2, -1).repeat(1, 1, 4),
    "padded": lambda x: F.pad(heads(x)[..., 3:], (1, 2), value=2.0).flatten(2),
    "listed": lambda x: x[..., torch.tensor([5, 1, 1, 63] * 16)],
    "written": written_through_views,
    "filled": filled_part_by_part,
    "compared": lambda x: torch.where((x > 0.3) | (x <= x.flip(-1)), x.abs(), x.sign()) + (x != 0),
    "rounded": lambda x: (x * 3).long() + x.floor() * x.ceil(),
    "tied": lambda x: x.floor().view(1, -1, 8, 8).topk(4)[0].repeat(1, 1, 1, 2).flatten(2),
    "groups": best_groups,
    "scattered": scattered_values,
    "streams": mixed_streams,
    "deviation": lambda x: x / x.std(-1, keepdim=True) + x.norm(dim=-1, keepdim=True),
    "positions": by_position,
}


def computed(spans, memory, group):
    """A group of every token's row, from the expressions that the back ends print."""

    def value(expression, columns):
        match expression:
            case Constant(number):
                return np.float32(number)
            case Address(load):
                picked = value(load.pick, columns).astype(int) * load.pick_stride if load.pick else 0
                within = load.offset + group * load.group_stride + columns * load.column_stride
                return np.arange(ROWS)[:, None] * load.row_stride + within + picked
            case Load(pointer):
                return memory[pointer][value(Address(expression), columns)]
            case Apply(kind, operands):
                return OPS[kind].reference(*(value(each, columns) for each in operands)).astype("f4")
            case Sum(terms, largest):
                return (np.max if largest else np.sum)(computed(terms, memory, group), 1, keepdims=True)

    parts = (np.broadcast_to(value(span.value, np.arange(span.width)), (ROWS, span.width)) for span in spans)
    return np.hstack(list(parts))


def lowered(module, x):
    """The result of a module's fused kernels."""
    [function] = module.functions
    memory = dict.fromkeys(function.parameters, x.ravel())
    for op in function.ops:
        if not op.body:
            memory[op.result] = module.constants[op["name"]].ravel()
            continue
        kernel = lower(Function("kernel", op.operands, (op,), op.results), ROWS)
        pointers = dict(zip(kernel.pointer_names, map(memory.get, op.operands), strict=False))
        for result, output in zip(op.results, kernel.outputs, strict=True):
            rows = np.hstack(
                [computed(output.row.spans, pointers, group) for group in range(output.row.groups)]
            )
            rows = np.argsort(-rows, kind="stable")[:, : output.top] if output.top else rows
            pointers[output.pointer] = memory[result] = rows.astype("f4").ravel()
    return memory[function.results[0]]


def assert_traces_to_the_same_numbers(forward):
    recorder, given, shape = (
        TorchRecorder(TRACED, ROWS),
        Value(Type("f32", (WIDTH,), TOKENS)),
        (1, TRACED, WIDTH),
    )
    build, x = recorder.build, torch.randn(1, ROWS, WIDTH, generator=torch.manual_seed(0))
    build.producers[given] = Op("parameter", (), (given,))
    with torch.inference_mode(), RealLiterals(), recorder:
        result = recorder.symbolic(
            forward(recorder.new_tensor(TracedTensor(given, shape), *shape)).flatten(2).sin()
        )
    assert not hasattr(result, "reason"), result.reason
    results = (build.traced(result).value,)
    function = Function("f", (given,), tuple(backward_slice(build.ops, results)), results)
    step, expected = (
        Step((Chunk(np.zeros(ROWS, np.int32), 0, np.empty(0, np.int32)),)),
        forward(x).sin().ravel(),
    )
    [found] = Evaluator(lambda op: build.constants[op["name"]]).call(function, [x[0].numpy()], step)
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)
    if not any(op.kind == "positions" for op in function.ops):
        verify(module := fuse_rows(canonicalize(Module((function,), build.constants), None), None))
        np.testing.assert_allclose(lowered(module, x.numpy()), expected, atol=1e-5)


@pytest.mark.parametrize("name", FORWARDS)
def test_a_row_op_has_pytorchs_values(name):
    assert_traces_to_the_same_numbers(FORWARDS[name])


MOVES = [
    lambda x: x.transpose(2, 3),
    lambda x: x[..., ::2],
    lambda x: x[:, :, -2:],
    lambda x: x.flip(-1),
    lambda x: x.flatten(2).unflatten(2, (-1, x.shape[2])),
    lambda x: torch.cat([x, x.sin()], 2),
    lambda x: torch.cat([x.cos(), x], 3),
    lambda x: torch.stack([x, -x], -1).flatten(3),
    lambda x: x[:, :, :1].expand(-1, -1, 3, -1),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x.sin().mean(-1)[:, :, None].repeat(1, 1, 2, 1),
    lambda x: x.clone().index_select(3, torch.tensor([0, -1 + x.shape[3], 0])),
]


@given(st.lists(st.sampled_from(range(len(MOVES))), min_size=1, max_size=5))
def test_any_chain_of_views_has_pytorchs_values(moves):
    def forward(x):
        x = heads(x)
        for move in moves:
            x = MOVES[move](x)
        return x

    assert_traces_to_the_same_numbers(forward)


@pytest.mark.slow
def test_they_match_pytorch_on_both_back_ends(checkpoint, fresh_cache, monkeypatch, tmp_path):
    """The input is the first layer's embedding, which is exact, so that no rounding decides a comparison."""
    model, folder = support.random_model(*support.FAMILIES["llama3"]), checkpoint("llama3")
    layer = type(model.model.layers[0])
    attend = layer.forward

    def forward(self, x, **options):
        if not self.self_attn.layer_idx:
            x = sum(each(x * 8) for each in FORWARDS.values()) / 8
        return attend(self, x, **options)

    monkeypatch.setattr(layer, "forward", forward)
    path = support.compile_for_here(folder, "rtx4090", tmp_path / "out", candidates=1, cache_dir=fresh_cache)
    artifact, [prompt] = Artifact(path), support.sequences(9)
    expected = support.reference_logits(model, prompt)
    for driver in None, SimulatedDriver.for_artifact(artifact):
        with closing(
            load_executor(artifact, device="auto" if driver else "cpu", driver=driver, max_batch=1)
        ) as executor:
            for _, step in support.ragged_steps([prompt], 4):
                executor.run(step)
                np.testing.assert_allclose(executor.logits(0), expected[step.chunks[0].end - 1], atol=2e-2)

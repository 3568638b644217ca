"""Runs the shards of a stage in the evaluator, and compares them with transformers."""

from functools import cache

import numpy as np

import support
from infc.compiler.build import create_build
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.program import plan_shard
from infc.compiler.programs import trace_programs
from infc.formats.weights import PLACE_BYTES
from infc.ir.evaluator import Evaluator
from infc.ir.graph import Function, walk
from infc.ir.verifier import verify


def traced_model(model, folder):
    model.save_pretrained(folder)
    return trace_programs(create_build(folder, target="cpu").inputs, None)["model"]


def _run_rank(shard, whole, weight, evaluator, mailboxes, step, results, parity):
    """Evaluates op by op, and pauses before each receive, so that the others can send."""
    given = []
    for function in shard.module.functions:
        values = dict(zip(function.parameters, given, strict=True))
        for op in walk(function.ops):
            if op.kind in ("mailbox", "control"):
                empty = np.zeros((32, *op.result.type.shape), np.int32)
                memory = mailboxes.setdefault((op.attributes.get("source"), op.attributes.get("name")), empty)
                rows = step.samplings if op.result.type.axis == "S" else step.tokens
                values[op.result] = memory[: len(rows)]
            elif op.kind == "places":
                (first, end), experts = op["held"], np.arange(op.result.type.size)
                stack = shard.program.weights.get(op["name"]) or whole.weights[op["name"]]
                is_held = (first <= experts) & (experts < end) & (parity is None or experts % 2 == parity)
                places = (experts - first) * (stack.bytes // (end - first) // PLACE_BYTES)
                values[op.result] = np.where(is_held, places, -1)
            elif op.kind == "slots":
                values[op.result] = weight(op)
            else:
                if op.kind == "receive":
                    yield
                alone = Function("op", tuple(dict.fromkeys(op.operands)), (op,), op.results)
                [values[op.result]] = evaluator.call(alone, [values[each] for each in alone.parameters], step)
        given = [values[result] for result in function.results]
    results.append(given)


def assert_ranks_match(model, folder, traced, modules, is_host_last=False):
    """Returns their programs. A card and its host have every other expert."""
    shards, prompt = [plan_shard(each, traced.program) for each in modules], support.sequences(50)[0]
    prompt = support.without_ties(model, prompt)
    expected, mailboxes = support.reference_logits(model, prompt), {}

    @cache
    def weight(op):
        if "cut" in op.attributes:
            return weight(traced.weight_ops[op["whole"]]).take(op["cut"].places, op["cut"].axis)
        known = traced.module.constants.get(op["name"])
        stored = traced.weight_ops[op["name"]] if op.kind == "slots" else op
        return support.source_values(folder, traced.source, stored) if known is None else known

    for shard in shards:
        verify(shard.module)
        assert all(lower(kernel, support.CONTEXT).name == kernel.name for kernel in shard.kernels.functions)
    evaluators = [Evaluator(weight, 96) for _ in shards]
    for _, step in support.ragged_steps([prompt], 23):
        results = []
        ranks = [
            _run_rank(
                shard, traced.program, weight, own, mailboxes, step, results, index if is_host_last else None
            )
            for index, (shard, own) in enumerate(zip(shards, evaluators, strict=True))
        ]
        # A host only answers, so it starts one receive ahead.
        if is_host_last:
            next(ranks[-1], None)
        while len(results) < len(ranks):
            for rank in ranks:
                next(rank, None)
        [(_, logits)] = filter(None, results)
        np.testing.assert_allclose(logits[0], expected[step.chunks[0].end - 1], atol=2e-2)
    return [shard.program for shard in shards]

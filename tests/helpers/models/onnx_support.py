"""Writes small ONNX decoders, and runs them in ONNX Runtime and through infc's IR."""

import os

import numpy as np
import onnx

import support
from infc.ir.evaluator import Evaluator
from infc.ir.graph import walk
from infc.passes.options import PassOptions
from infc.passes.pipeline import run_passes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


def session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def runtime_logits(path, tokens, width=16):
    """For a whole prompt. `width` is that of a head, where the graph leaves it open."""
    running, count = session(path), len(tokens)
    feeds = {"input_ids": [tokens], "attention_mask": [[1] * count], "position_ids": [range(count)]}
    feeds = {
        each.name: np.array(feeds[each.name], np.int64) for each in running.get_inputs() if each.name in feeds
    }
    for each in running.get_inputs():
        if len(each.shape) == 4:
            shape = 1, each.shape[1], 0, each.shape[3] if isinstance(each.shape[3], int) else width
            feeds[each.name] = np.zeros(shape, np.float16 if "16" in each.type else np.float32)
    return running.run(["logits"], feeds)[0][0].astype(np.float32)


def traced_logits(folder, source, tokens):
    def weight(op):
        if "tensor" not in op.attributes:
            return source.module.constants[op["name"]]
        return support.source_values(folder, source, op).astype(np.float32)

    [(_, step)] = support.ragged_steps([tokens], len(tokens))
    return Evaluator(weight).run(source.module, step)[0]


def finished(source):
    *_, (_, module) = run_passes(source.module, PassOptions(source.max_context, None, source.formats))
    return module


def layers(source):
    """For each layer: its kernels' kinds, and its attention's attributes and types."""
    found = []
    for layer in finished(source).functions[1:-1]:
        [op] = [op for op in walk(layer.ops) if op.kind == "paged_attention"]
        kinds = [op.kind for op in layer.ops if op.kind != "weight"]
        found.append((kinds, op["scale"], op["window"], [value.type for value in (*op.operands, op.result)]))
    return found


class Net:
    """Writes a graph: `net.Add(x, 1.0)` adds a node, and arrays and numbers become initializers."""

    def __init__(self):
        self.nodes, self.tensors, self.random = [], [], np.random.default_rng(0)

    def tensor(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.tensors.append(onnx.numpy_helper.from_array(array, f"tensor{len(self.tensors)}"))
        return self.tensors[-1].name

    def weight(self, *shape):
        return self.random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"value{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(onnx.helper.make_node(op, list(map(self.tensor, inputs)), names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def model(self, inputs, outputs):
        for name, value in outputs.items():
            self.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
        graph = onnx.helper.make_graph(
            self.nodes,
            "decoder",
            [onnx.helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
            [onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in outputs],
            self.tensors,
        )
        opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid("com.microsoft", 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def causal(net, query, key):
    return net.LessOrEqual(key, query)


class Decoder(Net):
    """One layer, with four query heads of 16 on two key heads. `attention` names one of the methods."""

    def __init__(self, attention="grouped", mask=causal, cache=True, tied=False, after=None, **options):
        super().__init__()
        self.rule, self.options, self.present = mask, options, {}
        self.inputs = {"input_ids": (INT64, ["b", "t"]), "attention_mask": (INT64, ["b", "all"])}
        self.pasts = ["past_key", "past_value"] if cache else []
        self.inputs |= dict.fromkeys(self.pasts, (FLOAT, ["b", 2, "p", 16]))
        self.length = self.Gather(self.Shape("attention_mask"), 1)
        start = self.Sub(self.length, self.Gather(self.Shape("input_ids"), 1))
        self.positions = self.Unsqueeze(self.Range(start, self.length, 1), [0])
        angles = np.arange(support.CONTEXT)[:, None] * 100.0 ** -np.linspace(0, 1, 8)
        self.tables = [self.tensor(table) for table in (np.cos(angles), np.sin(angles))]

        table = self.weight(support.VOCABULARY, 64)
        x = self.Gather(table, "input_ids")
        normal = self.RMSNormalization(x, self.weight(64))
        parts = [self.MatMul(normal, self.weight(64, width)) for width in (64, 32, 32)]
        x = self.Add(x, self.MatMul(getattr(self, attention)(*parts), self.weight(64, 64)))
        x = after(self, x) if after else x
        logits = self.MatMul(x, table.T.copy() if tied else self.weight(64, support.VOCABULARY))
        self.proto = self.model(self.inputs, {"logits": logits, **self.present})

    def save(self, path, external=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        model = onnx.ModelProto.FromString(self.proto.SerializeToString())
        onnx.save(model, path, save_as_external_data=bool(external), location=external)
        return path

    def mask(self):
        keys = self.Reshape(self.Range(0, self.length, 1), [1, 1, 1, -1])
        return self.rule(self, self.Reshape(self.positions, [1, 1, -1, 1]), keys)

    def heads(self, x):
        return self.Transpose(self.Reshape(x, [0, 0, -1, 16]), perm=[0, 2, 1, 3])

    def rows(self, x):
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def grouped(self, query, key, value):
        last = self.Cast(self.Sub(self.ReduceSum("attention_mask", [1], keepdims=0), 1), to=INT32)
        tables = self.tables
        if "long_from" in self.options:
            limit, angles = self.options.pop("long_from"), np.arange(support.CONTEXT)[:, None] * np.ones(8)
            short, long = _tables(angles[:limit] / 3, "short"), _tables(angles / 7, "long")
            tables = self.If(self.Greater(self.length, limit), outputs=2, then_branch=long, else_branch=short)
        options = {
            "num_heads": 4,
            "kv_num_heads": 2,
            "do_rotary": 1,
            "domain": "com.microsoft",
        } | self.options
        operands = query, key, value, *self.pasts, last, self.Cast(self.length, to=INT32), *tables
        result, self.present["key"], self.present["value"] = self.GroupQueryAttention(
            *operands, outputs=3, **options
        )
        return result

    def standard(self, query, key, value):
        query, key = (
            self.RotaryEmbedding(x, *self.tables, self.positions, num_heads=heads)
            for x, heads in ((query, 4), (key, 2))
        )
        operands = query, key, value, self.mask() if self.rule else "", *self.pasts
        result, self.present["key"], self.present["value"] = self.Attention(
            *operands, outputs=3, q_num_heads=4, kv_num_heads=2, **self.options
        )
        return result

    def repeated(self, x, past, axis=2):
        x = self.Concat(past, x, axis=2) if past else x
        shape = [2 if each == axis else 1 for each in range(5)]
        return self.Reshape(self.Expand(self.Unsqueeze(x, [axis]), shape), [1, 4, -1, 16])

    def multi_head(self, query, key, value):
        query, key = (
            self.RotaryEmbedding(x, self.positions, *self.tables, domain="com.microsoft")
            for x in (query, key)
        )
        key, value = (
            self.Reshape(self.Transpose(self.repeated(self.heads(x), past), perm=[0, 2, 1, 3]), [1, -1, 64])
            for x, past in zip((key, value), self.pasts, strict=True)
        )
        bias = self.Where(self.mask(), 0.0, -1e30)
        return self.MultiHeadAttention(query, key, value, "", "", bias, num_heads=4, domain="com.microsoft")

    def spelled_out(self, query, key, value):
        cut = [self.Slice(table, [0], self.Unsqueeze(self.length, [0])) for table in self.tables]
        cos, sin = (self.Concat(*[self.Gather(table, self.positions)] * 2, axis=-1) for table in cut)

        def rotated(x):
            first, second = self.Split(x, axis=-1, num_outputs=2, outputs=2)
            return self.Add(self.Mul(x, cos), self.Mul(self.Concat(self.Neg(second), first, axis=-1), sin))

        key, value = (
            self.repeated(x, past, self.options.get("repeat_axis", 2))
            for x, past in zip(
                (rotated(self.heads(key)), self.heads(value)), self.pasts or ["", ""], strict=True
            )
        )
        scores = self.Div(
            self.MatMul(rotated(self.heads(query)), self.Transpose(key, perm=[0, 1, 3, 2])), 4.0
        )
        scores = self.options.get("change", lambda net, scores: scores)(self, scores)
        return self.rows(self.MatMul(self.Softmax(self.Where(self.mask(), scores, -np.inf)), value))


def _tables(angles, name):
    tensors = [
        onnx.numpy_helper.from_array(function(angles).astype(np.float32), name + function.__name__)
        for function in (np.cos, np.sin)
    ]
    nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors]
    outputs = [onnx.helper.make_tensor_value_info(tensor.name, FLOAT, None) for tensor in tensors]
    return onnx.helper.make_graph(nodes, name, [], outputs)

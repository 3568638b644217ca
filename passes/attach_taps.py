"""The pass that lets a model's layers feed a drafter, and what prepares the drafter's part for it."""

from dataclasses import replace

from infc.ir.graph import HIDDEN, Function, Module, Value, producers
from infc.ir.ops.base import make_op
from infc.passes.choose_formats import choose_formats
from infc.passes.options import PassOptions, TapReader
from infc.passes.rewrite import backward_slice, clone, forward_slice, nearest_origins, rewrite


def attach_taps(module: Module, options: PassOptions) -> Module:
    """Project the hidden states that a drafter reads where they arise, and cache the result in the last layer.

        func layer1(%0) {                     func layer1(%0) {
          %8 = tap(%7) <layer=2>                %9 = matmul(%7, %fc.0)
          return %8                             return %7, %9
        }                                =>   }
        func layer2(%0) {                     func layer2(%0, %1) {
          ...                                   ...
        }                                       %9 = kv_write(%1) <cache="hidden">

    Only running sums cross the cuts between. They are ordinary values, so any layer can still start a stage.
    """
    if not any(op.kind == "tap" for function in module.functions for op in function.ops):
        return module
    if options.reader:
        module = _with_reader(module, options.reader)
    return rewrite(module, lambda _, op: op.operands[0] if op.kind == "tap" else None)


def _with_reader(module: Module, reader: TapReader) -> Module:
    (*layers, head), (sums, finish) = module.functions, reader.module.functions
    # The head runs only for the sampled rows, so the last layer repeats its norm if that is read.
    late = backward_slice(head.ops, _taps(head).values())
    copies, _ = clone(late, dict(zip(head.parameters, layers[-1].results, strict=True)))
    layers[-1] = replace(layers[-1], ops=(*layers[-1].ops, *copies))

    functions, missing, live = [], dict(zip(sums.parameters, reader.layers, strict=True)), list[Value]()
    for function in layers:
        taps, given = _taps(function), {value: Value(value.type) for value in live}
        parameters = *function.parameters, *given.values()
        given |= {value: taps[missing.pop(value)] for value in list(missing) if missing[value] in taps}
        later = forward_slice(sums.ops, missing)
        needed = (*(value for op in sums.ops if op.result in later for value in op.operands), *sums.results)
        live = [value for value in dict.fromkeys(needed) if value.type.axis and value not in later]
        ops, renamed = clone(backward_slice(sums.ops, set(live).difference(given), given), given)
        carried = [renamed[value] for value in live]
        if function is layers[-1]:
            ops += clone(finish.ops, dict(zip(finish.parameters, carried, strict=True)))[0]
            carried = []
        results = *function.results, *carried
        functions.append(replace(function, parameters=parameters, ops=(*function.ops, *ops), results=results))
    return Module((*functions, head), {**module.constants, **reader.module.constants})


def _taps(function: Function) -> dict[int, Value]:
    return {op["layer"]: op.result for op in function.ops if op.kind == "tap"}


def with_cache_writes(reader: TapReader, drafter: Module, options: PassOptions) -> TapReader:
    """Choose a reader's formats, and end it with the writes that a drafter needs, whose attention is paged by now.

    A drafter that recalls hidden states gets those. Any other attends to the keys and values that its own matrices
    make of them, so the reader repeats the ops from those matrices to the drafter's caches.
    """
    (sums, finish), [traced] = reader.module.functions, drafter.functions
    [hidden], [sums] = finish.results, choose_formats(Module((sums,)), options).functions
    if any(op.kind == "recall" for op in traced.ops):
        row = make_op("reshape", hidden, shape=(1, hidden.type.size))
        ops = [row, make_op("kv_write", row.result, cache=HIDDEN, format="f16", role=HIDDEN)]
    else:
        producer, writes = producers(traced.ops), [op for op in traced.ops if op.kind == "kv_write"]
        inputs = {
            op.operands[0]: hidden for write in writes for op in nearest_origins(producer, write.operands[0])
        }
        ops, _ = clone(backward_slice(traced.ops, [write.result for write in writes], inputs), inputs)
    names = {op["name"] for op in ops if op.kind == "weight"} & drafter.constants.keys()
    finish = replace(finish, ops=(*finish.ops, *ops), results=())
    return replace(reader, module=Module((sums, finish), {name: drafter.constants[name] for name in names}))

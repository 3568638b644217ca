"""Turns the options on number formats into the passes' settings and the cards' arithmetic, and warns of losses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from infc.artifact.schema.program import Program, Task, argument_names
from infc.compiler.frontend.interface import Checkpoint, ImportedDrafter, ImportedModel, SmallTensorReader
from infc.compiler.options import CompileOptions, overridden
from infc.compiler.planning.program import CompiledProgram
from infc.errors import warn
from infc.formats.weights import FORMATS, QuantizedFormat, WeightFormat
from infc.ir.graph import Module, Op
from infc.passes.choose_formats import packed_weights, weight_formats
from infc.passes.options import DRAFTER, PassOptions
from infc.passes.page_attention import page_attention

_FP8_BITS = 5.5
"""Measured: the divergence of fp8 weights lies between those of five and of six bits."""
_MAX_WEIGHT_BITS = 5.25
"""Measured: eight-bit arithmetic adds as much divergence as weights of 6.3 bits have, which is a quarter of this."""


def pass_options(
    task: Task, checkpoint: Checkpoint, source: ImportedModel, options: CompileOptions
) -> PassOptions:
    """The overrides name the model's tensors, so the draft does not follow them."""
    names = {
        tensor: [tensor, *source.aliases.get(tensor, ())]
        for tensor in (op["tensor"] for op in packed_weights(source.module))
    }
    for tensor in names.keys() & source.weight_sources.keys():
        names[tensor].append(source.weight_sources[tensor].tensor.name)
    tensors = SmallTensorReader(checkpoint.folder)

    def read(weight: Op) -> np.ndarray:
        return tensors.values(source.weight_source(weight), weight.result.type.shape).astype(np.float32)

    return PassOptions(
        source.max_context,
        options.quant,
        source.formats,
        options.kv,
        source.column_places,
        overridden(options.quant_override if task == "generate" else (), names),
        read if source.weight_sources and not options.force_kv else None,
        frees_windows=task == "generate",
        prefix=DRAFTER if isinstance(source, ImportedDrafter) else "",
        low_precision=options.activation_bits != 16 and not options.deterministic,
    )


@dataclass(frozen=True)
class FormatChoices:
    """What the passes would choose under another --quant or --kv, for the planner's advice."""

    simplified: Module
    settings: PassOptions

    def weights(self, quant: str) -> Mapping[str, str]:
        return weight_formats(self.simplified, replace(self.settings, quant=quant))

    @cached_property
    def fp8_caches(self) -> Mapping[str, str]:
        [paged] = page_attention(self.simplified, replace(self.settings, kv="fp8")).functions
        return {op["cache"]: op["format"] for op in paged.ops if op.kind == "kv_write"}


def warn_about_formats(compiled: CompiledProgram, settings: PassOptions) -> None:
    """Tells the user where a matrix or a cache has not got the format that was asked for, or may lose quality."""
    program, model, again, narrow = compiled.program, compiled.program.model.name, {}, {}
    for name, op in compiled.weight_ops.items():
        if (chosen := program.weights[name].format) == "table" or "tensor" not in op.attributes:
            continue
        tensor = op["tensor"]
        stored = settings.source_formats.get(tensor, "f32")
        if chosen != stored and all(isinstance(FORMATS[each], QuantizedFormat) for each in (stored, chosen)):
            again[tensor] = stored
        if chosen != settings.overrides.get(tensor, chosen):
            narrow[tensor] = f"{tensor} is {chosen}"
    if again:
        warn(
            f"{len(again)} of the {model}'s matrices are quantised already ({', '.join(sorted({*again.values()}))}), "
            "and quantising them again adds to their error. For the best quality compile the unquantised model, or "
            "a file of the size that you want with no --quant."
        )
    if narrow:
        warn(
            f"The blocks of a --quant-override format do not divide the rows of {len(narrow)} of its matrices, which "
            f"take the nearest format whose blocks do: for example, {next(iter(narrow.values()))}."
        )
    wide, roles = [], (f"{settings.prefix}keys.", f"{settings.prefix}values.")
    for index, layer in enumerate(program.layers):
        names = (name for name in argument_names((layer,), "cache") if name.startswith(roles))
        if {program.caches[name].format for name in names} - {settings.kv}:
            wide.append(str(index))
    if wide:
        warn(
            f"The KV cache stays f16 in layer{'s' * (len(wide) > 1)} {', '.join(wide)} of the {model}, where biases or "
            f"norm weights make keys that {settings.kv} would harm. --force-kv uses {settings.kv} there too."
        )


def _squared_error(format: WeightFormat) -> float:
    """Each bit halves a weight's error."""
    return 4.0 ** -(_FP8_BITS if isinstance(format, QuantizedFormat) and format.is_fp8 else format.bits)


def default_activation_bits(program: Program) -> int:
    """8 if the weights' own error hides that of eight-bit arithmetic, and 16 otherwise.

    The errors of all matrices add up in the answer, so the mean over the weights that a token meets decides.
    A mix such as q4_k_m therefore takes eight bits in its few wider matrices too.
    """
    weights = (program.weights[name] for name in argument_names(program.layers, "weight"))
    matrices = [
        (each.format, math.prod(each.shape) * each.share) for each in weights if each.format != "table"
    ]
    error = sum(count * _squared_error(FORMATS[format]) for format, count in matrices)
    return 8 if error > 4.0**-_MAX_WEIGHT_BITS * sum(count for _, count in matrices) else 16

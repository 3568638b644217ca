"""Turns the options on number formats into the passes' settings, and tells the user what came of them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from infc.artifact.schema.program import Task, argument_names
from infc.compiler.frontend.interface import Checkpoint, ImportedModel, SmallTensorReader
from infc.compiler.options import CompileOptions
from infc.compiler.planning.program import CompiledProgram
from infc.compiler.quant_overrides import overridden
from infc.formats.weights import FORMATS, QuantizedFormat
from infc.ir.graph import HIDDEN, Module, Op
from infc.passes.choose_formats import packed_weights, weight_formats
from infc.passes.options import PassOptions
from infc.passes.page_attention import page_attention

_log = logging.getLogger("infc")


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
        keeps_hidden=options.builtin_draft,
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
    program, role, again, narrow = compiled.program, compiled.program.model.name, {}, {}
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
        _log.warning(
            f"{len(again)} of the {role}'s matrices are quantised already ({', '.join(sorted({*again.values()}))}), "
            "and quantising them again adds to their error. For the best quality compile the unquantised model, or "
            "a file of the size that you want with no --quant."
        )
    if narrow:
        _log.warning(
            f"The blocks of a --quant-override format do not divide the rows of {len(narrow)} of its matrices, which "
            f"take the nearest format whose blocks do: for example, {next(iter(narrow.values()))}."
        )
    wide = [
        str(index)
        for index, layer in enumerate(program.layers)
        if any(
            program.caches[name].format not in (settings.kv, "f32")
            for name in argument_names((layer,), "cache")
            if name != HIDDEN
        )
    ]
    if wide:
        _log.warning(
            f"The KV cache stays f16 in layer{'s' * (len(wide) > 1)} {', '.join(wide)} of the {role}, where biases or "
            f"norm weights make keys that {settings.kv} would harm. --force-kv uses {settings.kv} there too."
        )

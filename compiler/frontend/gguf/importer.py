"""Imports a GGUF model: traces the transformers model that its metadata describes, and pairs the tensors."""

import logging
import math
from collections.abc import Iterable

from infc.artifact.schema.sources import Permute, WeightSource
from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.common.imported_model import FLOAT_FORMATS, ImportedModel, ReadOptions
from infc.compiler.frontend.gguf.config.architectures import GgufConfig, read_gguf_config
from infc.compiler.frontend.gguf.config.rope import ROPE_TENSORS
from infc.compiler.frontend.gguf.files.header import GgufTensor
from infc.compiler.frontend.gguf.files.model import GgufModel, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.tensors.finder import TensorFinder
from infc.compiler.frontend.gguf.tensors.layouts import find_experts, find_parameter, is_transposed
from infc.compiler.frontend.gguf.tensors.names import DRAFT_INPUT, DRAFT_NORM, TensorNameMap
from infc.compiler.frontend.gguf.vocab.text_files import read_text
from infc.compiler.frontend.torch.draft_head import no_draft_head
from infc.compiler.frontend.torch.meta_model import construct_config, scale_rope
from infc.compiler.frontend.torch.trace import TracedModel, trace_config
from infc.errors import InfcError
from infc.formats.weights import FORMATS, packed_bytes
from infc.weights.encodings.gguf_blocks import BLOCK_TYPES
from infc.weights.transforms import permute_order


def import_gguf(checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
    model = read_gguf_model(checkpoint.folder, checkpoint.main)
    config = read_gguf_config(model)
    architecture, settings = config.architecture, config.settings
    draft = f"blk.{settings['num_hidden_layers']}."
    if options.draft_head and draft + DRAFT_INPUT not in model.tensors:
        raise no_draft_head(model.label)
    text = read_text(model, settings["vocab_size"], options)
    traced = _trace(model, config, options)

    names = TensorNameMap(architecture, settings["num_hidden_layers"], options.draft_head)
    aliases = {own[0]: [names.of_parameter(each) for each in own[::-1]] for own, _ in traced.parameters}
    aliases |= {stack.name: [names.of_stack(stack)] for stack in traced.stacks}
    if options.draft_head and draft + DRAFT_NORM not in model.tensors:
        aliases["model.norm.weight"] = ["output_norm.weight"]
    tensors, sources = _pair(model, config, traced, {name: own[-1] for name, own in aliases.items()})
    if options.draft_head:
        # A layer may carry copies of the embedding and the head, and the draft uses the model's.
        copies = draft + "nextn.embed_tokens.", draft + "nextn.shared_head_head."
        unused = [name for name in tensors.unused if name.startswith(draft) and not name.startswith(copies)]
    else:
        unused = [name for name in tensors.unused if not name.startswith(config.unused_prefixes)]
    if unused:
        raise InfcError(
            f"{model.label} has tensors that a {architecture} model does not use: {abbreviate(unused)}. "
            "Leaving them out would change its answers, so compile the model's safetensors checkpoint instead."
        )
    _report_widening(tensor for name, tensor in tensors.stored.items() if name not in tensors.unused)
    formats, column_places = {}, {}
    for name, source in sources.items():
        formats[name] = source.format or FLOAT_FORMATS[model.tensors[source.tensor.name].kind]
        aliases[name] = [*dict.fromkeys([*aliases[name], source.tensor.name])]
        for each in source.transforms:
            if source.format and isinstance(each, Permute) and each.axis:
                column_places[name] = permute_order(each)
    sources = sources if options.with_weights else {}
    return ImportedModel(
        architecture, traced.context, traced.module, text, formats, sources, column_places, aliases
    )


def _trace(model: GgufModel, config: GgufConfig, options: ReadOptions) -> TracedModel:
    settings, scaling = config.settings, options.rope_scaling
    parsed = construct_config(settings["model_type"], settings, f"the metadata of {model.label}")
    is_scaled = ROPE_TENSORS[0] in model.tensors and config.architecture != "gemma4"
    if scaling and is_scaled and "original_max_position_embeddings" not in scaling:
        raise InfcError(
            f"{model.label} is scaled already, and does not say from what context. Add that to --rope-scaling, "
            'as in "original_max_position_embeddings": 8192.'
        )
    return trace_config(scale_rope(parsed, scaling), options)


def _pair(
    model: GgufModel, config: GgufConfig, traced: TracedModel, gguf_names: dict[str, str]
) -> tuple[TensorFinder, dict[str, WeightSource]]:
    """Find the source of each parameter and each stack of experts, given GGUF's names for them."""
    wanted = {}
    for (name, *_), shape in traced.parameters:
        wanted[gguf_names[name]] = (
            shape[::-1] if is_transposed(config.architecture, gguf_names[name]) else shape
        )
    for stack in traced.stacks:
        wanted[gguf_names[stack.name]] = stack.experts, len(stack.rows), *filter(None, [stack.columns])
    tensors = TensorFinder(model, wanted)
    sources = {name: find_parameter(tensors, config, gguf_names[name]) for (name, *_), _ in traced.parameters}
    sources |= {stack.name: find_experts(tensors, gguf_names[stack.name], stack) for stack in traced.stacks}
    return tensors, sources


def _report_widening(tensors: Iterable[GgufTensor]) -> None:
    widened: dict[str, list[GgufTensor]] = {}
    for tensor in tensors:
        if tensor.kind in BLOCK_TYPES and BLOCK_TYPES[tensor.kind].is_widened:
            widened.setdefault(tensor.kind, []).append(tensor)
    for kind, group in widened.items():
        format, stored = FORMATS[BLOCK_TYPES[kind].format], sum(tensor.bytes for tensor in group)
        shapes = ((math.prod(tensor.shape[:-1]), tensor.shape[-1]) for tensor in group)
        cost = sum(packed_bytes(format, *shape) for shape in shapes) - stored
        logging.getLogger("infc").warning(
            f"{kind} has no kernel, so it is widened to {format.name}, which holds the same values in {cost:,} bytes "
            f"more than the file's {stored:,}: {abbreviate((tensor.name for tensor in group), 6)}."
        )

"""Reads a GGUF model: traces the transformers model that its metadata describes, and pairs the tensors."""

import logging
import math
from collections.abc import Iterable

from infc.artifact.schema.sources import WeightSource
from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.gguf.config.architectures import GgufConfig, read_gguf_config
from infc.compiler.frontend.gguf.config.rope import ROPE_TENSORS
from infc.compiler.frontend.gguf.files.header import GgufTensor
from infc.compiler.frontend.gguf.files.model import GgufModel, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.tensors.finder import TensorFinder
from infc.compiler.frontend.gguf.tensors.layouts import find_experts, find_parameter, is_transposed
from infc.compiler.frontend.gguf.tensors.names import DRAFT_NORM, JOINER, TensorNameMap
from infc.compiler.frontend.gguf.vocab.text_files import read_text
from infc.compiler.frontend.torch.draft_head import no_draft_head
from infc.compiler.frontend.torch.meta_model import construct_config, scale_rope
from infc.compiler.frontend.torch.trace import TracedModel, trace_config
from infc.errors import InfcError
from infc.formats.weights import FORMATS, packed_bytes
from infc.weights.checkpoint_reader import from_runs
from infc.weights.encodings.gguf_blocks import BLOCK_TYPES


def read_gguf(checkpoint: Checkpoint, reading: ReadOptions) -> ImportedModel:
    contents = read_gguf_model(checkpoint.files, checkpoint.main)
    described = read_gguf_config(contents)
    architecture, settings = described.architecture, described.settings
    draft = f"blk.{settings['num_hidden_layers']}."
    if reading.draft_head and draft + JOINER not in contents.tensors:
        raise no_draft_head(contents.label)
    text = read_text(contents, settings["vocab_size"], reading)
    traced = _trace(contents, described, reading)

    names = TensorNameMap(architecture, settings["num_hidden_layers"], reading.draft_head)
    aliases = {own[0]: [names.of_parameter(each) for each in own[::-1]] for own, _ in traced.parameters}
    aliases |= {stack.name: [names.of_stack(stack)] for stack in traced.stacks}
    if reading.draft_head and draft + DRAFT_NORM not in contents.tensors:
        aliases["model.norm.weight"] = ["output_norm.weight"]
    tensors, recipes = _pair(contents, described, traced, {name: own[-1] for name, own in aliases.items()})
    if reading.draft_head:
        # A layer may carry copies of the embedding and the head, and the draft uses the model's.
        copies = draft + "nextn.embed_tokens.", draft + "nextn.shared_head_head."
        unused = [name for name in tensors.unused if name.startswith(draft) and not name.startswith(copies)]
    else:
        unused = [name for name in tensors.unused if not name.startswith(described.spare)]
    if unused:
        raise InfcError(
            f"{contents.label} has tensors that a {architecture} model does not use: {abbreviate(unused)}. "
            "Leaving them "
            "out would change its answers, so compile the model's safetensors checkpoint instead."
        )
    _report_widening(tensor for name, tensor in tensors.stored.items() if name not in tensors.unused)
    return ImportedModel(
        architecture,
        traced.context,
        traced.module,
        text,
        {name: tensors.format(recipe) for name, recipe in recipes.items()},
        recipes if reading.with_weights else {},
        {
            name: from_runs(each.column_runs)
            for name, each in recipes.items()
            if each.column_runs and each.format
        },
        {name: [*dict.fromkeys([*own, recipes[name].tensor])] for name, own in aliases.items()},
    )


def _trace(contents: GgufModel, described: GgufConfig, reading: ReadOptions) -> TracedModel:
    settings, scaling = described.settings, reading.rope_scaling
    config = construct_config(settings["model_type"], settings, f"the metadata of {contents.label}")
    is_scaled = ROPE_TENSORS[0] in contents.tensors and described.architecture != "gemma4"
    if scaling and is_scaled and "original_max_position_embeddings" not in scaling:
        raise InfcError(
            f"{contents.label} is scaled already, and does not say from what context. Add that to --rope-scaling, "
            'as in "original_max_position_embeddings": 8192.'
        )
    return trace_config(scale_rope(config, scaling), reading)


def _pair(
    contents: GgufModel, described: GgufConfig, traced: TracedModel, theirs: dict[str, str]
) -> tuple[TensorFinder, dict[str, WeightSource]]:
    """`theirs` has GGUF's name for each parameter and stack."""
    wanted = {}
    for (name, *_), shape in traced.parameters:
        wanted[theirs[name]] = shape[::-1] if is_transposed(described.architecture, theirs[name]) else shape
    for stack in traced.stacks:
        wanted[theirs[stack.name]] = stack.experts, stack.rows, *filter(None, [stack.columns])
    tensors = TensorFinder(contents, wanted)
    recipes = {name: find_parameter(tensors, described, theirs[name]) for (name, *_), _ in traced.parameters}
    recipes |= {stack.name: find_experts(tensors, theirs[stack.name], stack) for stack in traced.stacks}
    return tensors, recipes


def _report_widening(tensors: Iterable[GgufTensor]) -> None:
    widened: dict[str, list[GgufTensor]] = {}
    for tensor in tensors:
        if tensor.kind in BLOCK_TYPES and BLOCK_TYPES[tensor.kind].is_widened:
            widened.setdefault(tensor.kind, []).append(tensor)
    for kind, group in widened.items():
        format, stored = FORMATS[BLOCK_TYPES[kind].format], sum(tensor.bytes for tensor in group)
        cost = (
            sum(packed_bytes(format, math.prod(tensor.shape[:-1]), tensor.shape[-1]) for tensor in group)
            - stored
        )
        logging.getLogger("infc").warning(
            f"{kind} has no kernel, so it is widened to {format.name}, which holds the same values in {cost:,} bytes "
            f"more than the file's {stored:,}: {abbreviate((tensor.name for tensor in group), 6)}."
        )

"""Imports a GGUF model: traces the transformers model that its metadata describes, and pairs the tensors."""

import math
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from infc.artifact.schema.sources import Permute
from infc.compiler.frontend.chat_templates import PROBE_TOOLS, PROBE_TURNS, choose_templates
from infc.compiler.frontend.gguf.config import read_gguf_config
from infc.compiler.frontend.gguf.integer_tables import read_integer_table
from infc.compiler.frontend.gguf.model import GgufModel, GgufTensor, abbreviate, read_gguf_model
from infc.compiler.frontend.gguf.names import DRAFT_INPUT, gguf_names
from infc.compiler.frontend.gguf.tensors import TensorFinder
from infc.compiler.frontend.gguf.tokenizer import build_tokenizer
from infc.compiler.frontend.gguf.vocabulary import read_vocabulary
from infc.compiler.frontend.interface import FLOAT_FORMATS, Checkpoint, ImportedModel, ReadOptions, TextFiles
from infc.compiler.frontend.text_files import generation_config, stop_tokens, text_files
from infc.compiler.frontend.torch.draft_head import no_draft_head
from infc.compiler.frontend.torch.meta_model import construct_config, scale_rope
from infc.compiler.frontend.torch.trace import trace_config
from infc.errors import InfcError, RequestError, warn
from infc.formats.weights import FORMATS, packed_bytes
from infc.tokenizer.chat_template import ChatTemplate
from infc.weights.checkpoint_reader import permute_order
from infc.weights.gguf_blocks import BLOCK_TYPES

_WRITE_BOS = "{{ bos_token }}{# The model's file asks for a BOS, which its template leaves out. #}\n"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "penalty_last_n": "repeat_last_n"}
"""The keys under `general.sampling` that a generation config spells otherwise."""
_PENALISED_TOKENS = 64


def import_gguf(checkpoint: Checkpoint, options: ReadOptions) -> ImportedModel:
    model = read_gguf_model(checkpoint.folder, checkpoint.main)
    config = read_gguf_config(model)
    architecture, settings, scaling = model.architecture, config.settings, options.rope_scaling
    draft = f"blk.{settings['num_hidden_layers']}."
    if options.draft_head and draft + DRAFT_INPUT not in model.tensors:
        raise no_draft_head(model.label)
    if options.draft_head and not config.family.has_draft:
        raise no_draft_head(f"The {architecture} file {model.label}")
    text = read_text(model, settings["vocab_size"], options)
    settings = settings | ({"num_nextn_predict_layers": 1} if options.draft_head else {})
    parsed = construct_config(settings["model_type"], settings, f"the metadata of {model.label}")
    if scaling and config.has_fixed_factors and "original_max_position_embeddings" not in scaling:
        raise InfcError(
            f"{model.label} is scaled already, and does not say from what context. Add that to --rope-scaling, "
            'as in "original_max_position_embeddings": 8192.'
        )
    traced = trace_config(scale_rope(parsed, scaling), options, lambda _: partial(read_integer_table, model))
    aliases = gguf_names(model, config, traced, options.draft_head)
    sources = (tensors := TensorFinder(model, config)).find_all(traced, aliases)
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
    _report_widening(tensor for name, tensor in model.tensors.items() if name not in tensors.unused)
    formats, column_places = {}, {}
    for name, source in sources.items():
        # Quantised blocks cannot be transposed, so such a matrix is kept as floats.
        formats[name] = source.format or FLOAT_FORMATS.get(model.tensors[source.tensor.name].kind, "f16")
        aliases[name] = [*dict.fromkeys([*aliases[name], source.tensor.name])]
        for each in source.transforms:
            if source.format and isinstance(each, Permute) and each.axis:
                column_places[name] = permute_order(each)
    sources = sources if options.with_weights else {}
    return ImportedModel(
        architecture, traced.context, traced.module, text, formats, sources, column_places, aliases
    )


def _report_widening(tensors: Iterable[GgufTensor]) -> None:
    widened = [each for each in tensors if each.kind in BLOCK_TYPES and BLOCK_TYPES[each.kind].is_widened]
    for kind in dict.fromkeys(tensor.kind for tensor in widened):
        group = [tensor for tensor in widened if tensor.kind == kind]
        format, stored = FORMATS[BLOCK_TYPES[kind].format], sum(tensor.bytes for tensor in group)
        shapes = ((math.prod(tensor.shape[:-1]), tensor.shape[-1]) for tensor in group)
        cost = sum(packed_bytes(format, *shape) for shape in shapes) - stored
        warn(
            f"{kind} has no kernel, so it is widened to {format.name}, which holds the same values in {cost:,} bytes "
            f"more than the file's {stored:,}: {abbreviate((tensor.name for tensor in group), 6)}."
        )


def read_text(model: GgufModel, rows: int, options: ReadOptions) -> TextFiles:
    """Build the text files of a model whose embedding has this many rows."""
    generation = generation_config(_generation_settings(model), model.label, options.generation)
    if (vocabulary := read_vocabulary(model)) is None:
        if options.chat_template:
            raise InfcError(f"--chat-template needs a tokenizer, and {model.label} has none. Leave it out.")
        warn("The GGUF file has no tokenizer, so prompts will have to be token ids.")
        eos = model.metadata.get("tokenizer.ggml.eos_token_id")
        stops: list[Any] = [eos] if isinstance(eos, int) and 0 <= eos < rows else []
        stops += *generation.eos_token_id, *generation.stop_string_tokens(None)
        return text_files(generation, stops)
    if len(vocabulary.tokens) > rows:
        model.mismatch(f"has {len(vocabulary.tokens):,} tokens, and embeddings for {rows:,}")
    tokenizer, special = build_tokenizer(vocabulary), vocabulary.special_tokens
    templates = choose_templates(_stored_templates(model), options.chat_template)
    stops = stop_tokens(vocabulary.stop_tokens, templates, special, tokenizer)
    stops += *generation.eos_token_id, *generation.stop_string_tokens(tokenizer)
    if vocabulary.adds_bos:
        templates = {name: _with_bos(name, source, special) for name, source in templates.items()}
    return text_files(generation, stops, tokenizer.to_str(), templates, special)


def _generation_settings(model: GgufModel) -> dict[str, Any]:
    """`general.sampling` by transformers' names. A penalty counts 64 tokens unless told, and -1 means all."""
    prefix, metadata = "general.sampling.", model.metadata
    names = {key: key.removeprefix(prefix) for key in metadata if key.startswith(prefix)}
    settings = {_SAMPLING.get(name, name): metadata[key] for key, name in names.items()}
    last = settings.pop("repeat_last_n", _PENALISED_TOKENS)
    if settings.get("repetition_penalty", 1) != 1 and last != -1:
        settings["repeat_last_n"] = last
    return settings | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")}


def _stored_templates(model: GgufModel) -> dict[str, str]:
    """The templates by name: `tokenizer.chat_template` is the default, and `.NAME` after it is any other."""
    return {
        match[1] or "default": source
        for key, source in model.metadata.items()
        if (match := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key)) and isinstance(source, str)
    }


def _with_bos(name: str, source: str, special: dict[str, str]) -> str:
    """Make a template write a BOS. One that rejects the trial conversation is judged by its text."""
    variables = {"tools": PROBE_TOOLS} if name == "tool_use" else {}
    try:
        opening = ChatTemplate(source, special).render(PROBE_TURNS[:1], variables=variables)
        writes_bos = opening.lstrip().startswith(special["bos_token"])
    except RequestError:
        writes_bos = "bos_token" in source or special["bos_token"] in source
    return source if writes_bos else _WRITE_BOS + source

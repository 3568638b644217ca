"""Imports a drafter from any kind of file: checks that it fits its model, traces it, and pairs its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np

from infc.artifact.schema.sources import Permute, Transpose, WeightSource
from infc.compiler.frontend.drafters import graphs
from infc.compiler.frontend.drafters.models import meta_drafter
from infc.compiler.frontend.drafters.settings import DFlash2Settings, DFlashSettings, DrafterSettings
from infc.compiler.frontend.interface import Checkpoint, DraftTarget, ImportedDrafter, TextFiles
from infc.compiler.frontend.torch.trace import TracedModel, trace_model
from infc.errors import InfcError
from infc.ir.graph import Op, producers, users
from infc.passes.options import DRAFTER

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ROWS_AT_ONCE = 256
_Item = TypeVar("_Item")


class FoundTensors(NamedTuple):
    """The fields of `ImportedModel` that have the same names."""

    formats: Mapping[str, str]
    weight_sources: Mapping[str, WeightSource]
    column_places: Mapping[str, np.ndarray]


class DrafterFiles(Protocol):
    """A drafter's files. Tensors go by the names of the traced model's parameters."""

    label: str
    """The file to name in an error about its settings."""
    settings: DrafterSettings

    def has(self, parameter: str) -> bool:
        """Whether the files hold it. With random weights they hold nothing."""

    def draft_tokens(self) -> np.ndarray | None:
        """The model's token for each row of the drafter's head, if the files say."""

    def find_all(self, traced: TracedModel) -> FoundTensors:
        """Find the parameters, and refuse tensors that are missing or left over."""


@dataclass(frozen=True)
class _ModelEnds:
    """What a drafter has to fit: the widths of the model's taps, and the weight ops that it may borrow."""

    tap_widths: list[int]
    vocabulary: int
    embedding: Op
    head: Op
    head_bias: Op | None


def import_drafter(checkpoint: Checkpoint, files: DrafterFiles, target: DraftTarget) -> ImportedDrafter:
    settings, ends, theirs = files.settings, _ends_of(target), target.model
    layers = _tapped_layers(files, ends, target)
    tap_width = ends.tap_widths[layers[0]]
    model = meta_drafter(settings, len(layers), tap_width, files.label)
    width, rows = model.config.hidden_size, model.lm_head.out_features
    for what, own, wanted in (
        ("a hidden size", getattr(settings, "target_hidden_size", None) or width, tap_width),
        ("a vocabulary", model.config.vocab_size, ends.vocabulary),
    ):
        if own != wanted:
            _refuse_pair(files, target, f"is for a model with {what} of {own:,}, and that has {wanted:,}")
    block = settings if isinstance(settings, DFlashSettings) else None
    if block and block.mask_token_id >= ends.vocabulary:
        _refuse_pair(files, target, f"has the mask token {block.mask_token_id}, which that lacks")

    traced = trace_model(model, theirs.max_context)
    shapes = {names[0]: shape for names, shape in traced.parameters}
    lent = {
        name: op
        for name, op in ((EMBEDDING, ends.embedding), (HEAD, ends.head))
        if op["shape"] == shapes[name]
    }
    borrowed = {name: op for name, op in lent.items() if not files.has(name)}
    own_parameters = [each for each in traced.parameters if each[0][0] not in borrowed]
    found = _with_fc_parts(files.find_all(replace(traced, parameters=own_parameters)), len(layers), tap_width)
    for name, op in lent.items():
        if (source := found.weight_sources.get(name)) and _is_copy(checkpoint, source, target, op):
            borrowed[name] = op

    bias = ends.head_bias if HEAD in borrowed else None
    module = graphs.with_own_names(traced.module, borrowed, bias)
    if (tokens := _draft_tokens(files, rows, ends.vocabulary, bool(found.weight_sources))) is not None:
        module = graphs.in_model_vocabulary(module, tokens, ends.vocabulary)
    drafter = ImportedDrafter(
        settings.kind,
        theirs.max_context,
        module,
        TextFiles((), suppressed=theirs.text.suppressed),
        {**theirs.formats, **_prefixed(found.formats)},
        _prefixed(found.weight_sources),
        {**theirs.column_places, **_prefixed(found.column_places)},
        reader=graphs.tap_reader(settings, layers, tap_width, width, model.config.rms_norm_eps),
        block_size=block.block_size if block else 0,
        mask_token=block.mask_token_id if block else 0,
    ).with_suppressed_tokens()
    if isinstance(settings, DFlash2Settings):
        return replace(drafter, module=graphs.with_selector(drafter.module, settings))
    return drafter


def _prefixed(by_tensor: Mapping[str, _Item]) -> dict[str, _Item]:
    return {DRAFTER + name: each for name, each in by_tensor.items()}


def _ends_of(target: DraftTarget) -> _ModelEnds:
    [model] = target.model.module.functions
    producer, head = producers(model.ops), graphs.last_matmul(target.model.module)
    taps = {op["layer"]: op.result.type.size for op in model.ops if op.kind == "tap"}
    if not taps or sorted(taps) != list(range(len(taps))):
        raise InfcError(
            f"infc cannot tell the layers of {target.checkpoint.name} apart, so no drafter can read their hidden "
            "states. Compile a safetensors or GGUF copy of the model, or give --draft a smaller model."
        )
    tables = (producer[op.operands[0]] for op in model.ops if op.attributes.get("by") == "tokens")
    added = (producer[op.operands[1]] for op in users(model.ops).get(head.result, ()) if op.kind == "add")
    return _ModelEnds(
        [taps[layer] for layer in range(len(taps))],
        model.results[0].type.size,
        next(op for op in tables if "tensor" in op.attributes),
        producer[head.operands[1]],
        next((op for op in added if "tensor" in op.attributes), None),
    )


def _tapped_layers(files: DrafterFiles, ends: _ModelEnds, target: DraftTarget) -> list[int]:
    count, is_block = len(ends.tap_widths) - 1, isinstance(files.settings, DFlashSettings)
    if (made_for := getattr(files.settings, "num_target_layers", None) or count) != count:
        _refuse_pair(files, target, f"is for a model of {made_for} layers, and that has {count}")
    layers = files.settings.taps(count)
    if not all(is_block <= layer <= count for layer in layers):
        own = [layer - is_block for layer in layers]
        _refuse_pair(files, target, f"reads the layers {own}, and that has {count}")
    if {ends.tap_widths[layer] for layer in layers} != {ends.tap_widths[-1]}:
        raise InfcError(
            f"The states between the layers of {target.checkpoint.name} have another size than its last, as with "
            "several residual streams, and infc feeds no drafter from such. Use --draft builtin, or a smaller model."
        )
    return layers


def _refuse_pair(files: DrafterFiles, target: DraftTarget, problem: str) -> NoReturn:
    raise InfcError(
        f"The drafter of {files.label} does not fit {target.checkpoint.name}: it {problem}. Give --draft a drafter "
        "that was trained for this model."
    )


def _with_fc_parts(found: FoundTensors, taps: int, tap_width: int) -> FoundTensors:
    """Quantised blocks cannot be divided by their columns, so the parts of such an `fc` are read as floats."""
    formats, sources, whole = (
        dict(found.formats),
        dict(found.weight_sources),
        found.weight_sources.get(graphs.FC),
    )
    is_plain = formats[graphs.FC] in ("f32", "f16", "bf16")
    for index in range(taps):
        formats[graphs.fc_part(index)] = formats[graphs.FC] if is_plain else "f16"
        if whole:
            own = Permute(ranges=((index * tap_width, (index + 1) * tap_width, 1),))
            sources[graphs.fc_part(index)] = whole.then(Transpose()).then(own).then(Transpose())
    return FoundTensors(formats, sources, found.column_places)


def _is_copy(checkpoint: Checkpoint, source: WeightSource, target: DraftTarget, weight: Op) -> bool:
    """Whether the drafter's matrix has the values of the model's. Trainers save the frozen embedding with the rest."""
    if not target.may_compare:
        return False
    shape, starts = weight["shape"], range(0, weight["shape"][0], _ROWS_AT_ONCE)
    own = partial(checkpoint.reader().values, source, shape)
    theirs = partial(target.checkpoint.reader().values, target.model.weight_source(weight), shape)
    return all(np.array_equal(own(at, at + _ROWS_AT_ONCE), theirs(at, at + _ROWS_AT_ONCE)) for at in starts)


def _draft_tokens(files: DrafterFiles, rows: int, vocabulary: int, has_weights: bool) -> np.ndarray | None:
    """The token of each row of the head, or None if those are the model's tokens in their order."""
    tokens = files.draft_tokens()
    if tokens is None and (rows == vocabulary or not has_weights):
        tokens = np.arange(rows)
    if (
        tokens is None
        or tokens.shape != (rows,)
        or tokens.dtype.kind not in "iu"
        or not 0 <= tokens.min() <= tokens.max() < vocabulary
        or len(np.unique(tokens)) < rows
    ):
        raise InfcError(
            f"The drafter of {files.label} has {rows:,} tokens, so its tensor d2t should map each of them to a "
            f"different one of the model's {vocabulary:,}. Download the drafter again."
        )
    return None if np.array_equal(tokens, np.arange(vocabulary)) else tokens

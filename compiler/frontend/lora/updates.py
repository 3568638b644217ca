"""Fits an adapter to a traced base: matches its matrices, rounds them to f16, and checks that its prompts agree."""

import re
from collections.abc import Mapping

import numpy as np
from tokenizers import Tokenizer

from infc.compiler.frontend.chat_templates import PROBE_TOOLS, PROBE_TURNS, stored_templates, template_file_in
from infc.compiler.frontend.interface import Checkpoint, ImportedModel, TextFiles
from infc.compiler.frontend.lora.config import MERGE
from infc.compiler.frontend.lora.files import LoraAdapter, LoraPair
from infc.errors import InfcError, RequestError, warn
from infc.files.safetensors import StoredTensor
from infc.formats.weights import FORMATS, QuantizedFormat
from infc.passes.attach_adapters import adapter_targets
from infc.passes.options import AdapterTarget, LowRankUpdate
from infc.tokenizer.chat_template import ChatTemplate

_ROWS_AT_ONCE = 4096
_CHATS = PROBE_TURNS[:1], ({"role": "system", "content": "Be brief."}, *PROBE_TURNS, PROBE_TURNS[0])
_WITHOUT_EFFECT = re.compile(
    r"[ \u2581]*|[\W_]*(?:(?:finetune_right_|image_|video_|vision_|fim_)?pad(?:ding|_token|_id)?|\w+_soft_token"
    r"|(?:reserved\w*?|unused|dummy|placeholder|control|special)_?\d+)[\W_]*",
    re.IGNORECASE,
)
"""Padding, spare tokens and the places of pictures are in no prompt. GGUF files spell runs of spaces in another way."""


def updates_for(
    adapter: LoraAdapter, checkpoint: Checkpoint, model: ImportedModel
) -> dict[AdapterTarget, LowRankUpdate]:
    base = _AdaptedModel(adapter, checkpoint, model)
    for name, copy in adapter.copies.items():
        base.check_unchanged(name, copy)
    updates, unused = {}, []
    for pair in adapter.pairs:
        target, update = base.target(pair), _update(pair, adapter.label)
        if target is None and not update.gains.any():
            # Older releases of some models have projections that nothing reads, so training leaves them at zero.
            unused.append(pair.module)
        elif target is None and not base.tensor(f"{pair.module}.weight"):
            raise base.mismatch(f"adapts {pair.module}, and the model has no such matrix")
        elif target is None:
            raise InfcError(
                f"{adapter.label} adapts {pair.module}, which is neither a projection nor a table of tokens. {MERGE}"
            )
        elif target in updates:
            raise InfcError(f"{adapter.label} adapts {target.tensor} twice. Save one adapter in each folder.")
        else:
            updates[target] = update
    if unused:
        warn(f"{adapter.label} has untrained matrices that the model has no place for, such as {unused[0]}.")
    if not any(update.gains.any() for update in updates.values()):
        warn(f"{adapter.label} is all zeros, as before training, so it answers as the base does.")
    return updates


class _AdaptedModel:
    """Finds an adapter's modules among the weights of the model that it adapts."""

    def __init__(self, adapter: LoraAdapter, checkpoint: Checkpoint, model: ImportedModel) -> None:
        self._adapter, self._reader, self._model = adapter, checkpoint.reader(), model
        [function] = model.module.functions
        self._matrices = dict(adapter_targets(function).values())
        self._weights = {op["tensor"]: op for op in function.ops[::-1] if "tensor" in op.attributes}

    def target(self, pair: LoraPair) -> AdapterTarget | None:
        target = AdapterTarget(self.tensor(f"{pair.module}.weight") or "", pair.is_lookup)
        if target not in self._matrices:
            return None
        shape = self._matrices[target].result.type.shape[:: -1 if pair.is_lookup else 1]
        if (own := (pair.b.shape[0], pair.a.shape[1])) != shape:
            raise self.mismatch(f"is for a {pair.module} of {list(own)}, and the model's is {list(shape)}")
        return target

    def check_unchanged(self, name: str, copy: StoredTensor) -> None:
        """Refuse a saved copy that differs from the base's tensor. PEFT would use it, but adapters share a base."""
        label, weight = self._adapter.label, self._weights.get(self.tensor(name) or "")
        if weight is None:
            raise InfcError(f"{label} has the tensor {name}, which the model has no place for. {MERGE}")
        if copy.shape != (shape := weight.result.type.shape):
            raise InfcError(
                f"{label} has its own {name} of {list(copy.shape)}, and the model's is {list(shape)}. If tokens were "
                "added for training, merge it into its base with merge_and_unload(), and compile the merged model. "
                "If not, compile the base that it was trained on."
            )
        if not self._model.weight_sources:
            return
        tolerance = _tolerance(self._model.formats[weight["tensor"]])
        source, rows = self._model.weight_source(weight), np.atleast_2d(copy.map())
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            theirs = rows[first : first + _ROWS_AT_ONCE].astype(np.float32)
            ours = self._reader.values(source, shape, first, first + _ROWS_AT_ONCE).astype(np.float32)
            errors, lengths = (np.linalg.norm(each, axis=1) for each in (theirs - ours, theirs))
            # Rounding takes more from the nearly empty rows of unused tokens.
            allowed = tolerance * np.maximum(lengths, 0.1 * lengths.mean())
            if not (close := errors <= allowed).all():
                raise InfcError(
                    f"{label} has its own {name}, which differs from the model's in row {first + close.argmin()}. "
                    "Compile the base that it was trained on; or if that tensor was changed for training, merge the "
                    "adapter with merge_and_unload(), and compile the merged model."
                )

    def mismatch(self, problem: str) -> InfcError:
        base = self._adapter.config.original_base
        return InfcError(
            f"{self._adapter.label} {problem}. Compile the base that it was trained on{f', {base}' * bool(base)}."
        )

    def tensor(self, saved: str) -> str | None:
        """The base's name for a tensor. It may have been trained inside a multimodal model, or without its head."""
        name = saved.replace("language_model.", "", 1)
        for each in name, f"model.{name}", f"transformer.{name}":
            if each in self._weights:
                return each
        tables = {each.tensor for each in self._matrices if each.is_lookup}
        tied = (each.tensor for each in self._matrices if not each.is_lookup and each.tensor in tables)
        return next(tied, None) if name == "lm_head.weight" else None


def _tolerance(name: str) -> float:
    """How far rounding can take a row in this format from an unchanged copy of it, as a share of its length."""
    if not isinstance(format := FORMATS[name], QuantizedFormat):
        # Either may have been through bf16, which moves a number by up to one part in 256.
        return 0.005
    return float(min(0.5, 16 * 2 ** -(32 * format.words / format.span)))


def _update(pair: LoraPair, label: str) -> LowRankUpdate:
    """Round a pair to f16. Each rank is first scaled by a power of two, so that f16 keeps its small numbers."""
    factors, gains = [], np.full(pair.a.shape[0], pair.scaling)
    for tensor, axis in (pair.a, 1), (pair.b, 0):
        values = tensor.map().astype(np.float64)
        if not np.isfinite(values).all():
            raise InfcError(
                f"{label} has NaN or infinity in {tensor.name}, so its training diverged. Use an earlier checkpoint."
            )
        peaks, exponents = np.frexp(np.abs(values).max(axis, keepdims=True))
        factors.append(np.ldexp(values, -exponents).astype(np.float16))
        gains = gains * np.ldexp(np.sign(peaks), exponents).ravel()
    if not np.abs(gains).max() <= np.finfo(np.float32).max:
        raise InfcError(
            f"{label} overflows in {pair.module}. Check lora_alpha, or use an earlier checkpoint."
        )
    return LowRankUpdate(factors[0], factors[1], gains.astype(np.float32))


def check_prompts(adapter: LoraAdapter, text: TextFiles, is_chosen: bool) -> None:
    """Refuse an adapter that was saved with other tokens or another template, unless the user chose one."""
    if text.tokenizer is None:
        return
    _check_added_tokens(adapter, text.tokenizer)
    own = stored_templates(adapter.folder)
    if "default" not in own or _prompts(own, text) == _prompts(text.chat_templates, text):
        return
    problem = f"{adapter.label} was saved with a chat template that writes other prompts than the artifact's."
    if is_chosen:
        warn("%s It gets those of --chat-template.", problem)
        return
    model_file = text.folder and template_file_in(text.folder)
    raise InfcError(
        f"{problem} An artifact has one template, so choose it: --chat-template {template_file_in(adapter.folder)} "
        f"for the adapter's{f', or --chat-template {model_file} for the original' if model_file else ''}."
    )


def _prompts(templates: Mapping[str, str], text: TextFiles) -> list[str | None]:
    if not templates:
        return []
    template = ChatTemplate(templates["default"], text.special_tokens, templates.get("tool_use"))

    def render(chat: tuple[dict[str, str], ...], tools: object) -> str | None:
        try:
            prompt = template.render(chat, variables={"tools": tools})
        except RequestError:
            return None
        # A GGUF file's template gets a BOS that its tokenizer would add.
        return prompt.removeprefix(text.special_tokens.get("bos_token", ""))

    return [render(chat, tools) for chat in _CHATS for tools in (None, PROBE_TOOLS)]


def _check_added_tokens(adapter: LoraAdapter, tokenizer: str) -> None:
    """Refuse tokens that the adapter's tokenizer added or renamed. With spare rows, that changes no shape."""
    if not (file := adapter.folder / "tokenizer.json").is_file():
        return
    try:
        added = Tokenizer.from_file(str(file)).get_added_tokens_decoder()
    except Exception as error:
        raise InfcError(f"{file} does not load: {error}. Save it again, or remove it.") from None
    base = Tokenizer.from_str(tokenizer)
    for id, token in sorted(added.items()):
        if not _WITHOUT_EFFECT.fullmatch(token.content) and base.token_to_id(token.content) != id:
            raise InfcError(
                f"{adapter.label} was trained with {token.content!r} as token {id}, which the model's tokenizer "
                "does not have. Compile a copy of the model that has the adapter's tokenizer files."
            )

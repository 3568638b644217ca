"""What the rest of the compiler needs from a model, whatever kind of file it came in."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from infc.artifact.layout import CHAT_TEMPLATES, RESPONSE_TEMPLATE, TOKENIZER
from infc.artifact.schema.sources import WeightSource
from infc.ir.graph import Module, Op


@dataclass(frozen=True)
class ReadOptions:
    """The options that bear on how a model is read."""

    with_weights: bool = True
    max_context: int | None = None
    rope_scaling: Mapping[str, Any] | None = None
    chat_template: Path | None = None
    generation: Mapping[str, Any] | None = None
    """Settings that replace those of generation_config.json."""
    context_cap: int | None = None
    """A draft needs no more context than its model has."""
    draft_head: bool = False
    """Whether to read the model's multi-token-prediction layer in place of the model."""


@dataclass(frozen=True)
class ExpertStack:
    """One matrix or bias of every expert in a layer. It stands for a tensor, though files store it in many ways."""

    module: str
    part: Literal["gate", "up", "down"]
    parameter: str
    """The one of the traced model that holds it."""
    experts: int
    rows: int
    columns: int | None
    """None for a bias."""
    first_row: int = 0
    row_step: int = 1
    transposed: bool = False
    """These three say where it lies in each expert's share of the parameter."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.part}_proj.{'weight' if self.columns else 'bias'}"


@dataclass(frozen=True)
class TextFiles:
    stop_tokens: tuple[int, ...]
    tokenizer: str | None = None
    chat_templates: Mapping[str, str] = field(default_factory=dict)
    """By the keys of `CHAT_TEMPLATES`."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    sampling: dict[str, float] = field(default_factory=dict)
    response_template: Mapping[str, Any] | None = None
    """transformers' description of how the model's answers are parsed."""
    suppressed: tuple[int, ...] = ()
    """The tokens that an answer never holds."""

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def files(self) -> dict[str, str]:
        """The text of each file in the artifact."""
        texts = {CHAT_TEMPLATES[name]: source for name, source in self.chat_templates.items()}
        if self.tokenizer is not None:
            texts[TOKENIZER] = self.tokenizer
        if self.response_template is not None:
            texts[RESPONSE_TEMPLATE] = json.dumps(self.response_template, indent=1) + "\n"
        return texts


@dataclass(frozen=True)
class ImportedModel:
    """The mappings go by the `tensor` of the module's weight ops."""

    architecture: str
    max_context: int
    module: Module
    text: TextFiles
    formats: Mapping[str, str]
    """The format that holds each tensor exactly."""
    recipes: Mapping[str, WeightSource]
    """Of whole tensors. Empty when the weights are random."""
    column_places: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For those whose recipes have `g_idx`."""
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Other names that users know a tensor by, beside that of its recipe."""

    def recipe(self, weight: Op) -> WeightSource:
        whole, attributes = self.recipes[weight["tensor"]], weight.attributes
        transposed = whole.transposed != attributes.get("transposed", False)
        first_row = whole.first_row + attributes.get("first_row", 0)
        return whole.model_copy(update={"transposed": transposed, "first_row": first_row})

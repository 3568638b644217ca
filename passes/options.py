"""What the passes are told about a build."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from infc.ir.graph import Module, Op

QUANT_MIXES = {"q5_k_m": ("q5_k", "q6_k"), "q4_k_m": ("q4_k", "q6_k")}
"""The format of most matrices, and that of the sensitive ones."""
DRAFTER = "draft."
"""How the names of a drafter's weights and caches start, since its model's program uses some of them too."""


@dataclass(frozen=True)
class AdapterTarget:
    """A matrix of the checkpoint that an adapter may update."""

    tensor: str
    is_lookup: bool
    """A tied embedding and head are one tensor, and each has updates of its own."""


@dataclass(frozen=True)
class LowRankUpdate:
    """A LoRA update, which adds `b @ diag(gains) @ a` to a matrix, or the transpose of that to a table of tokens."""

    a: np.ndarray
    b: np.ndarray
    gains: np.ndarray


AdapterUpdates = Mapping[AdapterTarget, LowRankUpdate]
"""All that one adapter changes."""


@dataclass(frozen=True)
class TapReader:
    """What a drafter computes of a model's hidden states. The model's own steps run it."""

    layers: tuple[int, ...]
    """The layers whose inputs it reads."""
    module: Module
    """Two functions. The first takes those states and gives sums over them, and the second finishes the sums."""


@dataclass(frozen=True)
class PassOptions:
    max_context: int
    quant: str | None = None
    source_formats: Mapping[str, str] = field(default_factory=dict)
    kv: str = "f16"
    column_places: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For tensors whose groups are not runs of columns: where each column is once the groups are together."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The formats that some tensors get in place of `quant`."""
    read_weight: Callable[[Op], np.ndarray] | None = None
    """Gives the values of small tensors. Without it, every layer's cache has the format `kv`."""
    frees_windows: bool = True
    """Whether pages behind a window are freed. A draft has no pool for them, and so keeps every page."""
    hidden_width: int = 0
    """The numbers that a built-in draft reads for each token. The model caches them, and so does that draft."""
    reader: TapReader | None = None
    prefix: str = ""
    """It starts the names of the tables and caches that passes add."""
    adapters: Sequence[AdapterUpdates] = ()
    low_precision: bool = False
    """Whether cards may multiply quantised weights in fewer than 16 bits."""

"""The record that says how one `general.architecture` is read, and the parts that many such records share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from infc.artifact.schema.sources import MapValues, Permute, WeightSource
from infc.compiler.frontend.gguf.hyperparameters import Hyperparameters, Settings
from infc.compiler.frontend.gguf.model import GgufModel
from infc.compiler.frontend.gguf.rope import whole_rope

Shape = tuple[int, ...]
Harmless = dict[str, tuple[Any, ...]]
WINDOW, ROPE_PATTERN, GATING = "attention.sliding_window", "attention.rope_pattern", "expert_gating_func"
SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN, SQRT_SOFTPLUS = 1, 2, 3, 4
"""The values of `GATING`. A 0 leaves the choice to the architecture."""
GELU: Harmless = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new", "gelu", "geglu")}
FIXED_ROPE_PATTERN: Harmless = {ROPE_PATTERN: ()}
"""For a model that rotates only in some layers, which a file cannot choose."""


class Tensors(Protocol):
    """A file's tensors, from which a family makes the parameters of transformers' model."""

    model: GgufModel
    settings: Settings

    def shape(self, name: str) -> Shape:
        """The shape of the parameter that has this name in GGUF."""

    def find(self, name: str) -> WeightSource:
        """The source of that parameter, which the file holds unchanged, alone or inside a fused tensor."""

    def take(self, name: str, shape: Shape, stored: Shape | None = None) -> WeightSource:
        """One of the file's tensors, which must have this shape, or the shape `stored` if that is given."""

    def join(self, names: Sequence[str], shape: Shape, counts: Sequence[int] = ()) -> WeightSource:
        """The rows of some tensors, which together have this shape. Without `counts` they are equally many."""


@dataclass(frozen=True)
class Family:
    configure: Callable[[Hyperparameters, Settings], Settings]
    """Takes the settings that all models have, and gives the model type and the family's own."""
    rope: Callable[[Hyperparameters], Settings] | None = whole_rope
    """Gives `rope_parameters`, if the model rotates."""
    norm: Literal["rms", "layer"] = "rms"
    """Which key holds the epsilon."""
    experts: Literal["never", "optional", "always"] = "never"
    layers: Literal["alike", "hybrid", "uneven"] = "alike"
    """A hybrid's layers have a size of 0 for the parts that they lack. `configure` checks uneven ones."""
    has_latent: bool = False
    """Whether attention is MLA, whose keys and values may differ in width."""
    has_draft: bool = False
    """Whether its multi-token-prediction layer can be the built-in draft."""
    may_lack_draft: bool = False
    """Whether a file may declare such a layer and leave it out, even of `block_count`."""
    scales_embedding: bool = False
    """By the root of its width."""
    applied: tuple[str, ...] = ()
    """The keys that it applies, among those that `checks.py` refuses."""
    harmless: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values of keys that say what its model does anyway, where those differ from most models'."""
    named_like: str = ""
    """For an architecture that the gguf package does not know: one that has most of its tensors' names."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """GGUF's names for the modules and parameters that the gguf package does not know. A layer's go without it."""
    restore: Callable[[Tensors, str], WeightSource] = lambda tensors, name: tensors.find(name)
    """Gives a parameter by its name in GGUF, with the transforms that undo the converter's."""
    ignored: Callable[[Settings], Iterable[str]] = lambda settings: ()
    """Gives the prefixes of the tensors that a file may hold in vain."""


def layer_word(name: str) -> str:
    """The `attn_q` of `blk.0.attn_q.weight`."""
    return name.split(".")[2] if name.startswith("blk.") else ""


def restore_rotated_halves(tensors: Tensors, name: str) -> WeightSource:
    """The converter reorders queries and keys, since llama.cpp rotates neighbours and transformers a head's halves."""
    source, width = tensors.find(name), tensors.settings["head_dim"]
    if layer_word(name) in ("attn_q", "attn_k"):
        return source.then(Permute(ranges=((0, width, 2), (1, width, 2))))
    return source


def without_added_one(source: WeightSource, name: str) -> WeightSource:
    """For norms whose gain is 1 + w, which the converter stores as that sum. Those of recurrent layers are plain."""
    is_shifted = name.endswith("norm.weight") and layer_word(name) != "ssm_norm"
    return source.then(MapValues(offset=-1)) if is_shifted else source

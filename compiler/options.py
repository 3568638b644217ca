"""A build's options, and the checks on them that need no model, and so no slow imports."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, get_args

from infc.artifact.schema.stages import OptimizationGoal
from infc.errors import InfcError
from infc.formats.arithmetic import ACTIVATION_BITS
from infc.formats.kv_cache import CACHE_FORMATS
from infc.formats.weights import QUANT_TARGETS
from infc.passes.options import QUANT_MIXES
from infc.runtime.devices.registry import local_targets
from infc.targets.catalog import TargetDevice, parse_targets

PathLike = str | os.PathLike[str]
MAX_CONTEXT = 1 << 24
"""Positions are computed in fp32, which is exact up to here."""
DEFAULT_CANDIDATES, MAX_CANDIDATES = 2, 64
QuantOverrides = str | Sequence[str] | Mapping[str, str]
_NAMES_SHOWN = 8
_VIEW_SUFFIX = re.compile(r"(\.T)?(\[\d+:\d+\])*$")
"""The suffix that names a transposed or sliced view of a tensor."""


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The options that name no file. Every one is part of the build's key."""

    quant: str | None = None
    quant_override: Sequence[str] = ()
    kv: str = "f16"
    force_kv: bool = False
    max_context: int | None = None
    split: Sequence[int] | None = None
    optimize: OptimizationGoal = "speed"
    rope_scaling: Mapping[str, Any] | None = None
    override_generation_config: Mapping[str, Any] | None = None
    weights: str = "copy"
    candidates: int = DEFAULT_CANDIDATES
    deterministic: bool = False
    activation_bits: int | None = None
    """None leaves the choice to `default_activation_bits`."""
    builtin_draft: bool = False
    cpu_libraries: bool = True
    """Whether to build kernels for the CPU. The artifacts that check a card need none."""
    machine: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a `HostMachine`."""
    may_join: bool = False
    """Whether the planner chooses between tensor parallel and a pipeline."""

    def __post_init__(self) -> None:
        for flag, value, known in (
            ("--quant", self.quant, [None, *QUANT_TARGETS, *QUANT_MIXES]),
            ("--kv", self.kv, CACHE_FORMATS),
            ("--optimize", self.optimize, get_args(OptimizationGoal)),
            ("--weights", self.weights, ["copy", "link", "random"]),
        ):
            if value not in known:
                raise InfcError(f"Unknown {flag} {value!r}. Choose from {', '.join(filter(None, known))}.")
        if self.activation_bits not in (None, *ACTIVATION_BITS):
            raise InfcError(f"--activation-bits must be 16, 8 or 4, not {self.activation_bits}.")
        for rule in self.quant_override:
            parse_rule(rule)
        if self.max_context is not None and not 2 <= self.max_context <= MAX_CONTEXT:
            raise InfcError(f"--max-context must be between 2 and {MAX_CONTEXT:,}, not {self.max_context}.")
        if not 1 <= self.candidates <= MAX_CANDIDATES:
            raise InfcError(f"--candidates must be between 1 and {MAX_CANDIDATES}, not {self.candidates}.")


def _entries(target: str | Sequence[str | TargetDevice]) -> Sequence[str | TargetDevice]:
    return target.split(",") if isinstance(target, str) else target


def is_auto(target: str | Sequence[str | TargetDevice]) -> bool:
    """Whether a build is for this very machine."""
    return any(str(entry).strip().lower() == "auto" for entry in _entries(target))


def resolve_targets(target: str | Sequence[str | TargetDevice]) -> tuple[TargetDevice, ...]:
    """Parses --target. `auto` in a list stands for the cards here, as in `auto,cpu`."""
    targets: list[TargetDevice] = []
    for entry in _entries(target):
        if isinstance(entry, TargetDevice):
            targets.append(entry)
        elif is_auto([entry]):
            targets += local_targets()
        else:
            targets += parse_targets(str(entry))
    # A name is a folder of kernels, which cards can share only if they differ in nothing but memory.
    kinds: dict[str, str] = {}
    for card in filter(None, (device.card for device in targets)):
        if kinds.setdefault(card.name, card.kind) != card.kind:
            raise InfcError(f"Two different cards are named {card.name}. Give one a file with another name.")
    return tuple(targets) or (TargetDevice(),)


def check_memory_is_known(targets: Sequence[TargetDevice], options: CompileOptions) -> None:
    if options.optimize == "context" and len({device.memory is None for device in targets}) > 1:
        raise InfcError("--optimize context needs the memory of every stage. Give the CPU's, as in cpu:64GB.")


def as_rules(given: QuantOverrides | None) -> tuple[str, ...]:
    """The rules of `--quant-override`, each as PATTERN=FORMAT."""
    if isinstance(given, Mapping):
        return tuple(f"{pattern}={format}" for pattern, format in given.items())
    return (given,) if isinstance(given, str) else tuple(given or ())


def parse_rule(rule: str) -> tuple[str, str]:
    pattern, _, format = (part.strip() for part in str(rule).rpartition("="))
    if not pattern:
        raise InfcError(f"--quant-override takes PATTERN=FORMAT, like down_proj=q6_k, not {rule!r}.")
    if format.lower() not in QUANT_TARGETS:
        raise InfcError(
            f"Unknown format in --quant-override {rule!r}. Choose from {', '.join(QUANT_TARGETS)}."
        )
    return pattern, format.lower()


def overridden(rules: Iterable[str], names: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The format of each matrix that a rule matches by one of its names. The last rule wins."""
    formats: dict[str, str] = {}
    for pattern, format in map(parse_rule, rules):
        pattern = _VIEW_SUFFIX.sub("", pattern) or pattern
        # GGUF's output.weight is a whole name, and also part of every attn_output.weight.
        matched = [tensor for tensor, own in names.items() if pattern in own] or [
            tensor
            for tensor, own in names.items()
            if any(pattern in name or fnmatchcase(name, f"*{pattern}*") for name in own)
        ]
        if not matched:
            stored = [own[-1] for own in names.values()]
            closest = get_close_matches(pattern, stored, 2)
            shown = dict.fromkeys([*closest, *stored[:_NAMES_SHOWN], stored[-1]])
            raise InfcError(
                f"--quant-override {pattern!r} matches none of the model's {len(names)} matrices. Use a part of a "
                f"name such as {', '.join(shown)}. A tied head has the embedding's name."
            )
        formats |= dict.fromkeys(matched, format)
    return formats

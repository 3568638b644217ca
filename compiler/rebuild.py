"""`infc compile ARTIFACT`: new kernels and a new plan around an artifact's weights, with no source model."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from infc.artifact.reader import REMEDY, Artifact
from infc.artifact.schema.stages import HostMachine, by_stage
from infc.artifact.writer import check_outside
from infc.build_cache.store import BuildCache, digest
from infc.compiler.caching.cached_build import CachedBuild, Exporter, Workspace, keep_entry
from infc.compiler.caching.inputs import BuildSettings, read_rankings
from infc.compiler.machine import MACHINE_OPTIONS, describe_machine
from infc.compiler.options import CompileOptions, PathLike, check_memory_is_known, is_auto, resolve_targets
from infc.errors import InfcError, explain_validation_error
from infc.targets.catalog import TargetDevice, targets_of
from infc.targets.placement import PreviousPlan
from infc.utils.paths import resolved
from infc.utils.progress import Progress, silent

_CHANGEABLE_OPTIONS = "split", "optimize", "deterministic", "activation_bits", "candidates"
"""The options that bear on nothing but the kernels and the plan."""


class Rebuild(CachedBuild):
    """A build from an artifact. Options that are not given stay as the artifact has them."""

    def __init__(
        self,
        source: Artifact,
        target: str | Sequence[str | TargetDevice] | None = None,
        *,
        tuning: PathLike | Sequence[PathLike] | None = None,
        cache_dir: PathLike | None = None,
        progress: Progress = silent,
        **given: Any,
    ) -> None:
        stated = {name: given.pop(name) for name in MACHINE_OPTIONS if name in given}
        if refused := ["--" + name.replace("_", "-") for name in given if name not in _CHANGEABLE_OPTIONS]:
            raise InfcError(
                f"{source.path} is an artifact, which keeps its weights, caches, context and template. Leave out "
                f"{', '.join(refused)}, or compile the source model."
            )
        manifest, planning, own = source.manifest, source.manifest.planning, _own_targets(source)
        targets = own if target is None else resolve_targets(target)
        is_planned_anew = target is not None or "optimize" in given or bool(stated)
        is_here = target is not None and is_auto(target)
        split = (
            None if is_planned_anew else tuple(each[0].layers for each in by_stage(manifest.program.stages))
        )
        # Format 4 has 8 bits for any weights, unless another number was asked for.
        has_old_default = (manifest.format_version, manifest.activation_bits) == (4, 8)
        kept: dict[str, Any] = {
            "split": [end - first for first, end in split] if split and planning.by_hand else None,
            "optimize": planning.goal,
            "deterministic": manifest.deterministic,
            "activation_bits": None if has_old_default else manifest.activation_bits,
            "candidates": manifest.candidates,
            # New targets are in another machine.
            "machine": describe_machine(
                targets, is_here, HostMachine() if target else planning.machine, **stated
            ),
            "may_join": is_here and len(targets) > 1,
        }
        options = CompileOptions(**kept | given)
        if is_planned_anew:
            check_memory_is_known(targets, options)
        rankings = read_rankings(tuning, targets)
        own_kinds = {device.card and device.card.kind for device in (*own, TargetDevice())}
        for device in (TargetDevice(), *targets):
            stored = manifest.tuning.get(device.name)
            if stored and (device.card and device.card.kind) in own_kinds:
                rankings[device.name] = stored | rankings.get(device.name, {})
        self._source = source
        previous = PreviousPlan(planning.tokens, split, "" if is_planned_anew else planning.reason)
        self._settings = BuildSettings(targets, options, rankings, previous=previous)
        super().__init__(cache_dir, progress)

    @cached_property
    def key(self) -> str:
        """The checksum stands for every file of the artifact."""
        return digest(self._source.checksum, self._settings.key(self._cache))

    def in_cache(self) -> AbstractContextManager[Path]:
        """All of the artifact but its weight files, with no warnings. It is not pruned until the block ends."""
        return keep_entry(self._entry(self._cache, self._cache, quiet=True))

    def _is_source(self, folder: Path) -> bool:
        return resolved(folder) == resolved(self._source.path)

    def _destination(self, output: PathLike | None, dump: PathLike | None) -> Path:
        destination = Path(output or re.sub(r"[/\0]", "-", self._source.manifest.model.name) + ".infc")
        if not self._is_source(destination):
            check_outside(self._source.path, {"-o": destination, "--dump": dump})
        return destination

    def _compile(self, work: Workspace) -> None:
        from infc.compiler.driver import compile_artifact

        compile_artifact(self._source, self._settings, work)

    def _export(self, entry: Path, cache: BuildCache, folder: Path, destination: Path) -> None:
        if (exporter := Exporter(entry, cache, {})).is_at(destination):
            return
        names, weights = self._source.manifest.weight_files, {}
        for done, name in enumerate(names, 1):
            weights[name] = self._source.file(name)
            self._progress("Checking weights", done, len(names))
        exporter.copy_to(folder, weights, self._is_source(destination))


def _own_targets(source: Artifact) -> tuple[TargetDevice, ...]:
    """The targets that an artifact was compiled for. A CPU that only takes experts has no stage."""
    planning = source.manifest.planning
    host = [TargetDevice(None, planning.host_memory)] if planning.hosts_experts else []
    try:
        return *targets_of(source.manifest), *host
    except ValidationError as error:
        cause = explain_validation_error(error)
    except ValueError:
        cause = "they are not one for each stage"
    raise InfcError(f"{source.path} is damaged: its cards are not valid ({cause}). {REMEDY}")

"""`infc compile ARTIFACT`: new kernels and a new plan around an artifact's weights, with no source model."""

import logging
import platform
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from infc.artifact.layout import CHAT_TEMPLATES, RESPONSE_TEMPLATE, TOKENIZER
from infc.artifact.reader import REMEDY, Artifact
from infc.artifact.schema.kernels import CpuLibrary
from infc.artifact.schema.manifest import Manifest
from infc.artifact.schema.sources import CheckpointRef
from infc.artifact.writer import atomic_folder, check_outside, write_manifest
from infc.build_cache.store import BuildCache, digest, pinned, size_limit
from infc.compiler.backends.base import BuildContext
from infc.compiler.backends.registry import open_backends
from infc.compiler.caching.build_warnings import entry_with_warnings
from infc.compiler.caching.cached_build import CachedBuild, retry_if_damaged
from infc.compiler.caching.inputs import BuildSettings, rankings_in
from infc.compiler.caching.lineage import with_lineage
from infc.compiler.options import CompileOptions, PathLike, check_memory_is_known, resolve_targets
from infc.errors import InfcError, explain_validation_error
from infc.targets.catalog import TargetDevice, targets_of
from infc.targets.placement import PreviousPlan
from infc.utils.progress import Progress, silent

_CHANGEABLE = "split", "optimize", "deterministic", "activation_bits", "candidates"
"""The options that bear on nothing but the kernels and the plan."""


class Rebuild:
    """It is used like a `Build`. What is not given stays as the artifact has it."""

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
        if refused := ["--" + name.replace("_", "-") for name in given if name not in _CHANGEABLE]:
            raise InfcError(
                f"{source.path} is an artifact, which keeps its weights, caches, context and template. Leave out "
                f"{', '.join(refused)}, or compile the source model."
            )
        self._source, self._store, self._progress = source, BuildCache(cache_dir), progress
        manifest, planning, own = source.manifest, source.manifest.planning, _own_slots(source)
        slots = own if target is None else resolve_targets(target)
        is_planned_anew = target is not None or "optimize" in given
        split = None if is_planned_anew else tuple(stage.layers for stage in manifest.program.stages)
        # Format 4 has 8 bits for any weights, unless another number was asked for.
        has_old_default = (manifest.format_version, manifest.activation_bits) == (4, 8)
        kept: dict[str, Any] = {
            "split": [end - first for first, end in split] if split and planning.by_hand else None,
            "optimize": planning.goal,
            "deterministic": manifest.deterministic,
            "activation_bits": None if has_old_default else manifest.activation_bits,
            "candidates": manifest.candidates,
        }
        options = CompileOptions(**kept | given)
        if is_planned_anew:
            check_memory_is_known(slots, options)
        rankings, same = (
            rankings_in(tuning, slots),
            {slot.card and slot.card.kind for slot in (*own, TargetDevice())},
        )
        for slot in (TargetDevice(), *slots):
            if (slot.card and slot.card.kind) in same and (earlier := manifest.tuning.get(slot.name)):
                rankings[slot.name] = earlier | rankings.get(slot.name, {})
        self._setup = BuildSettings(slots, options, rankings, open_backends())
        self._earlier, self.was_cached = PreviousPlan(planning.tokens, split), True
        size_limit()

    @cached_property
    def key(self) -> str:
        """The checksum stands for every file of the artifact."""
        return digest(self._source.checksum, self._earlier, self._setup.key(self._store))

    @retry_if_damaged
    def write(self, output: PathLike | None, dump: PathLike | None = None) -> Path:
        source = self._source
        name = re.sub(r"[/\0]", "-", source.manifest.model.name)
        destination = Path(output or f"{name}.infc")
        check_outside(destination, {"--dump": dump, "The build cache": self._store.folder})
        if not (in_place := destination.resolve() == source.path.resolve()):
            check_outside(source.path, {"-o": destination, "--dump": dump})
        with atomic_folder(destination) as folder, tempfile.TemporaryDirectory(dir=folder) as aside:
            store = self._store
            if not store.is_writable() and (dump or not store.has("artifacts", self.key)):
                logging.getLogger("infc").warning(
                    "The build cache %s is not writable, so it is not used.", store.folder
                )
                store = BuildCache(aside)
            with self._entry(store, dump) as built:
                if not (named := CachedBuild(built, {})).is_at(destination, store):
                    named.copy_to(folder, store, self._checked_weights(), in_place)
        return destination

    @contextmanager
    def in_cache(self) -> Iterator[Path]:
        """All of the artifact but its weight files, with no notices. It is not pruned until the block ends."""
        with ExitStack() as pin:
            with self._entry(self._store, None, quiet=True) as folder:
                pin.enter_context(pinned(folder))
            yield folder

    def _checked_weights(self) -> dict[str, Path]:
        names, found = self._source.manifest.weight_files, {}
        for done, name in enumerate(names, 1):
            found[name] = self._source.file(name)
            self._progress("Checking weights", done, len(names))
        return found

    def _entry(
        self, store: BuildCache, dump: PathLike | None, quiet: bool = False
    ) -> AbstractContextManager[Path]:
        def make(folder: Path) -> None:
            self.was_cached = False
            write_manifest(
                folder, self._make(folder, store, Path(dump) if dump else None).model_dump(mode="json")
            )
            store.trim()

        return entry_with_warnings(store, self.key, make, again=bool(dump), quiet=quiet)

    def _make(self, folder: Path, store: BuildCache, dump: Path | None) -> Manifest:
        from infc.compiler.driver import assemble
        from infc.compiler.stored_ir import stored_programs
        from infc.compiler.write_weights import build_quantizers

        source, old = self._source, self._source.manifest

        def weights(context: BuildContext) -> tuple[dict[str, CheckpointRef], tuple[CpuLibrary, ...]]:
            if any(library.machine != platform.machine() for library in old.quantizers):
                return old.links, build_quantizers(old.programs, old.links, folder, context)
            # Weights that an earlier load has packed are cached under the hash of this very library.
            copy(name for name in old.files if name.startswith("kernels/quantizer/"))
            return old.links, old.quantizers

        def copy(names: Iterable[str]) -> None:
            for name in filter(old.files.__contains__, names):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source.read(name))

        copy([TOKENIZER, RESPONSE_TEMPLATE, *CHAT_TEMPLATES.values()])
        parts = stored_programs(source)
        new = assemble(self._setup, parts, weights, folder, store, dump, self._progress, self._earlier)
        files = store.list_files(folder) | {name: old.files[name] for name in old.weight_files}
        # The packages that read the model are still those that did.
        made = {
            "toolchain": old.toolchain | new.toolchain,
            "files": dict(sorted(files.items())),
            "source": old.source,
        }
        return with_lineage(new.model_copy(update=made), source)


def _own_slots(source: Artifact) -> tuple[TargetDevice, ...]:
    """A CPU that only takes experts has no stage."""
    planning = source.manifest.planning
    try:
        return (
            *targets_of(source.manifest),
            *[TargetDevice(None, planning.host_memory)] * planning.hosts_experts,
        )
    except ValueError as error:
        cause = (
            explain_validation_error(error)
            if isinstance(error, ValidationError)
            else "they are not one for each stage"
        )
        raise InfcError(f"{source.path} is damaged: its cards are not valid ({cause}). {REMEDY}") from None

"""`infc.compile`: from a model to an artifact, through the build cache."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from infc.artifact.layout import is_artifact
from infc.artifact.reader import Artifact
from infc.artifact.schema.stages import OptimizationGoal
from infc.artifact.writer import atomic_folder, check_outside
from infc.build_cache.store import BuildCache, digest, pinned, size_limit
from infc.build_cache.watched import WatchedBuildCache
from infc.compiler.backends.registry import open_backends
from infc.compiler.caching.build_warnings import entry_with_warnings, suppress_warnings
from infc.compiler.caching.cached_build import CachedBuild, retry_if_damaged
from infc.compiler.caching.inputs import BuildInputs, rankings_in
from infc.compiler.frontend.lora.files import Lora, named_paths, open_adapter, refuse_unused_adapter
from infc.compiler.frontend.registry import open_model
from infc.compiler.options import CompileOptions, PathLike, check_memory_is_known, resolve_targets
from infc.compiler.quant_overrides import QuantOverrides, as_rules
from infc.compiler.rebuild import Rebuild
from infc.targets.catalog import TargetDevice
from infc.utils.paths import user_path
from infc.utils.progress import Progress, silent
from infc.utils.sizes import format_size

_log = logging.getLogger("infc")


def compile(
    model: PathLike,
    target: str | Sequence[str] | None = None,
    output: PathLike | None = None,
    *,
    quant: str | None = None,
    quant_override: QuantOverrides | None = None,
    kv: str | None = None,
    force_kv: bool = False,
    max_context: int | None = None,
    split: Sequence[int] | None = None,
    optimize: OptimizationGoal | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    chat_template: PathLike | None = None,
    override_generation_config: Mapping[str, Any] | None = None,
    weights: str | None = None,
    draft: PathLike | None = None,
    lora: Lora | None = None,
    deterministic: bool | None = None,
    activation_bits: int | None = None,
    candidates: int | None = None,
    tuning: PathLike | Sequence[PathLike] | None = None,
    cache_dir: PathLike | None = None,
    dump: PathLike | None = None,
    progress: Progress = silent,
) -> Path:
    """Compile a hub name, a checkpoint folder, a GGUF or ONNX file, or an artifact. Returns the new artifact's folder.

    The arguments are the flags of `infc compile`. None is a flag's default, or what an artifact was built with.
    `quant_override` is a list of "PATTERN=FORMAT", or a dictionary from patterns to formats.
    `lora` is a dictionary from adapters' names to their paths, or a list of "NAME=PATH".
    """
    build = create_build(
        model,
        target=target,
        quant=quant,
        quant_override=as_rules(quant_override) or None,
        kv=kv,
        force_kv=force_kv or None,
        max_context=max_context,
        split=None if split is None else list(map(int, split)),
        optimize=optimize,
        rope_scaling=None if rope_scaling is None else dict(rope_scaling),
        chat_template=chat_template,
        override_generation_config=dict(override_generation_config or {}) or None,
        weights=weights,
        draft=draft,
        lora=lora or None,
        deterministic=deterministic,
        activation_bits=activation_bits,
        candidates=candidates,
        tuning=tuning,
        cache_dir=cache_dir,
        progress=progress,
    )
    return build.write(output, dump)


def create_build(model: PathLike, **arguments: Any) -> "Build | Rebuild":
    """An argument of None counts as not given."""
    given = {name: value for name, value in arguments.items() if value is not None}
    folder = user_path(model)
    if is_artifact(folder) or (folder.suffix == ".infc" and not folder.exists()):
        return Rebuild(Artifact(folder, to_run=False), **given)
    return Build(model, **given)


class Build:
    """Making one checks all that needs no model. The other keywords are the fields of `CompileOptions`."""

    def __init__(
        self,
        model: PathLike,
        target: str | Sequence[str | TargetDevice] = "auto",
        *,
        draft: PathLike | None = None,
        lora: Lora | None = None,
        chat_template: PathLike | None = None,
        tuning: PathLike | Sequence[PathLike] | None = None,
        cache_dir: PathLike | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> None:
        self._options, self._progress = CompileOptions(**options, builtin_draft=draft == "builtin"), progress
        draft = None if self._options.builtin_draft else draft
        self._models = {"model": os.fspath(model)} | ({"draft": os.fspath(draft)} if draft else {})
        self._adapters = named_paths(lora)
        self._slots, self._backends, self._store = (
            resolve_targets(target),
            open_backends(),
            BuildCache(cache_dir),
        )
        check_memory_is_known(self._slots, self._options)
        self._chat_template = Path(chat_template) if chat_template else None
        self._rankings = rankings_in(tuning, self._slots)
        self._sources, self.was_cached = WatchedBuildCache(cache_dir), True
        # A wrong $INFC_CACHE_SIZE should fail now, not after the work.
        size_limit()

    @cached_property
    def inputs(self) -> BuildInputs:
        with_weights = self._options.weights != "random"
        checkpoints = {
            role: open_model(name, with_weights, self._sources, self._progress)
            for role, name in self._models.items()
        }
        adapters = tuple(
            open_adapter(name, path, checkpoints["model"], self._sources)
            for name, path in self._adapters.items()
        )
        refuse_unused_adapter(self._models["model"], checkpoints["model"], adapters)
        return BuildInputs(
            self._slots,
            self._options,
            self._rankings,
            self._backends,
            checkpoints,
            self._chat_template,
            adapters,
        )

    @cached_property
    def key(self) -> str:
        return self.inputs.key(self._sources)

    @retry_if_damaged
    def write(self, output: PathLike | None, dump: PathLike | None = None) -> Path:
        destination = Path(output or f"{self.inputs.checkpoints['model'].name}.infc")
        check_outside(destination, {"--dump": dump, "The build cache": self._store.folder})
        with atomic_folder(destination) as folder, tempfile.TemporaryDirectory(dir=folder) as aside:
            store, bulk = self._stores(BuildCache(aside), again=bool(dump))
            with self._unnamed(store, bulk, dump) as built:
                named = CachedBuild(built, self._names)
                if bulk is not self._store:
                    named.link_to(folder, bulk)
                elif not named.is_at(destination, store):
                    named.copy_to(folder, store)
        return destination

    @contextmanager
    def in_cache(self) -> Iterator[Path]:
        """An artifact to run where it lies, which is not pruned until the block ends."""

        def make(folder: Path) -> None:
            with self._unnamed(self._store, self._store, None) as built:
                CachedBuild(built, self._names).link_to(folder, self._store)

        with ExitStack() as pin:
            with entry_with_warnings(self._store, digest(self.key, self._names), make) as folder:
                pin.enter_context(pinned(folder))
            yield folder

    @property
    def _names(self) -> dict[str, str]:
        return {role: checkpoint.name for role, checkpoint in self.inputs.checkpoints.items()}

    def _stores(self, aside: BuildCache, again: bool) -> tuple[BuildCache, BuildCache]:
        """For the kernels, and for the weights. `aside` lies beside the artifact, and goes with the build."""
        if not again and self._store.has("artifacts", self.key):
            return self._store, self._store
        if not self._store.is_writable():
            _log.warning("The build cache %s is not writable, so it is not used.", self._store.folder)
            return aside, aside
        if not self._store.has_room_for(size := self._packed_bytes()):
            _log.warning(
                "The build cache has no room for %s of weights, so it keeps only the kernels.",
                format_size(size),
            )
            return self._store, aside
        return self._store, self._store

    def _packed_bytes(self) -> int:
        """Only a trace tells how many weights the files hold, and in what formats. Most builds need just a bound."""
        if not (bound := self.inputs.max_packed_bytes()) or self._store.has_room_for(bound):
            return bound
        from infc.compiler.programs import trace_programs

        with suppress_warnings():
            programs = [part.program for part in trace_programs(self.inputs, None).values()]
        return sum(weight.bytes for program in programs for weight in program.weights.values())

    def _unnamed(
        self, store: BuildCache, bulk: BuildCache, dump: PathLike | None
    ) -> AbstractContextManager[Path]:
        @self._sources.unchanged()
        def make(folder: Path) -> None:
            from infc.compiler.driver import assemble_model

            self.was_cached = False
            assemble_model(self.inputs, folder, store, bulk, Path(dump) if dump else None, self._progress)
            store.trim()

        return entry_with_warnings(bulk, self.key, make, again=bool(dump))

"""`infc.compile`: from a model to an artifact, through the build cache."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from infc.artifact.layout import is_artifact
from infc.artifact.reader import Artifact
from infc.artifact.schema.stages import OptimizationGoal
from infc.build_cache.store import BuildCache, WatchedBuildCache, digest
from infc.compiler.caching.cached_build import (
    CachedBuild,
    Exporter,
    Workspace,
    entry_with_warnings,
    keep_entry,
    record_warnings,
)
from infc.compiler.caching.inputs import BuildInputs, BuildSettings, read_rankings
from infc.compiler.frontend.lora.files import Lora, named_paths, open_adapter, refuse_unused_adapter
from infc.compiler.frontend.registry import open_model
from infc.compiler.machine import MACHINE_OPTIONS, describe_machine
from infc.compiler.options import (
    CompileOptions,
    PathLike,
    QuantOverrides,
    as_rules,
    check_memory_is_known,
    is_auto,
    resolve_targets,
)
from infc.compiler.rebuild import Rebuild
from infc.targets.catalog import TargetDevice
from infc.utils.paths import user_path
from infc.utils.progress import Progress, silent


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
    cpu_cores: int | None = None,
    ram_bandwidth: float | str | None = None,
    bus: float | str | None = None,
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
    arguments: dict[str, Any] = locals() | {
        "quant_override": as_rules(quant_override) or None,
        "force_kv": force_kv or None,
        "split": None if split is None else list(map(int, split)),
        "rope_scaling": None if rope_scaling is None else dict(rope_scaling),
        "override_generation_config": dict(override_generation_config or {}) or None,
        "lora": lora or None,
    }
    del arguments["output"], arguments["dump"]
    return create_build(**arguments).write(output, dump)


def create_build(model: PathLike, **arguments: Any) -> CachedBuild:
    """The build of a model or of an artifact. An argument of None counts as not given."""
    given = {name: value for name, value in arguments.items() if value is not None}
    folder = user_path(model)
    if is_artifact(folder) or (folder.suffix == ".infc" and not folder.exists()):
        return Rebuild(Artifact(folder, to_run=False), **given)
    return Build(model, **given)


class Build(CachedBuild):
    """A build from a model. Creating it checks all that needs no model. Other keywords are `CompileOptions`."""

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
        stated = {name: options.pop(name, None) for name in MACHINE_OPTIONS}
        parsed = CompileOptions(**options, builtin_draft=draft == "builtin")
        draft = None if parsed.builtin_draft else draft
        self._models = {"model": os.fspath(model)} | ({"draft": os.fspath(draft)} if draft else {})
        self._adapters = named_paths(lora)
        self._chat_template = Path(chat_template) if chat_template else None
        check_memory_is_known(targets := resolve_targets(target), parsed)
        machine = describe_machine(targets, is_auto(target), **stated)
        parsed = replace(parsed, machine=machine, may_join=is_auto(target) and len(targets) > 1)
        self._settings = BuildSettings(targets, parsed, read_rankings(tuning, targets))
        self._sources = WatchedBuildCache(cache_dir)
        super().__init__(cache_dir, progress)

    @cached_property
    def inputs(self) -> BuildInputs:
        """Finds and hashes the checkpoints and adapters."""
        with_weights = self._settings.options.weights != "random"
        checkpoints = {
            program: open_model(name, with_weights, self._sources, self._progress)
            for program, name in self._models.items()
        }
        adapters = tuple(
            open_adapter(name, path, checkpoints["model"], self._sources)
            for name, path in self._adapters.items()
        )
        refuse_unused_adapter(self._models["model"], checkpoints["model"], adapters)
        return BuildInputs(
            **vars(self._settings),
            checkpoints=checkpoints,
            chat_template=self._chat_template,
            adapters=adapters,
        )

    @cached_property
    def key(self) -> str:
        return self.inputs.key(self._sources)

    def in_cache(self) -> AbstractContextManager[Path]:
        """An artifact to run where it lies, which is not pruned until the block ends."""

        def make(folder: Path) -> None:
            with self._entry(self._cache, self._cache) as entry:
                Exporter(entry, self._cache, self._names).link_to(folder)

        return keep_entry(entry_with_warnings(self._cache, digest(self.key, self._names), make))

    @property
    def _names(self) -> dict[str, str]:
        return {program: checkpoint.name for program, checkpoint in self.inputs.checkpoints.items()}

    def _destination(self, output: PathLike | None, dump: PathLike | None) -> Path:
        return Path(output or f"{self._names['model']}.infc")

    def _compile(self, work: Workspace) -> None:
        from infc.compiler.driver import compile_model

        with self._sources.unchanged():
            compile_model(self.inputs, work)

    def _export(self, entry: Path, cache: BuildCache, folder: Path, destination: Path) -> None:
        exporter = Exporter(entry, cache, self._names)
        if cache is not self._cache:
            exporter.link_to(folder)
        elif not exporter.is_at(destination):
            exporter.copy_to(folder)

    def _packed_bytes(self) -> int:
        """Only a trace tells how many weights the files hold, and in what formats. Most builds need just a bound."""
        if not (bound := self.inputs.max_packed_bytes()) or self._cache.has_room_for(bound):
            return bound
        from infc.compiler.programs import trace_programs

        with record_warnings(quiet=True):
            traced = trace_programs(self.inputs, None).values()
        return sum(weight.bytes for each in traced for weight in each.program.weights.values())

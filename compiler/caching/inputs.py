"""All that goes into a build, and its key: a hash of contents, with no path, time or environment."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

from infc.artifact.schema.kernels import Rankings
from infc.build_cache.store import BuildCache, digest
from infc.compiler.backends.registry import Backends, open_backends
from infc.compiler.frontend.interface import Checkpoint
from infc.compiler.frontend.lora.files import LoraAdapter
from infc.compiler.options import CompileOptions, PathLike, parse_rule
from infc.files.folders import file_hash
from infc.formats.weights import FORMATS
from infc.passes.options import QUANT_MIXES
from infc.targets.catalog import TargetDevice
from infc.targets.placement import PreviousPlan
from infc.targets.records import rankings_for, read_records
from infc.version import PACKAGE_FOLDER, __version__

_RUNNING_FOLDERS = "bench", "cli", "evaluation", "runtime", "selftest", "simulator"
"""The only folders whose code cannot change an artifact."""
_KERNEL_PACKAGES = "numpy", "jinja2"
_MODEL_PACKAGES = "torch", "transformers", "tokenizers", "gguf", "onnx", "ml-dtypes"
_MIN_BITS, _WIDENED = 1.5, "iq1_wide"
"""The fewest bits that any file has for a weight, and the format that such weights are widened to."""


def read_rankings(tuning: PathLike | Sequence[PathLike] | None, targets: Sequence[TargetDevice]) -> Rankings:
    """Reads the user's tuning records for the CPU and these targets. With any file, each of those has an entry."""
    files = [tuning] if isinstance(tuning, str | os.PathLike) else tuning or ()
    records = [each for file in files for each in read_records(Path(file))]
    return {target.name: rankings_for(records, target.card) for target in (TargetDevice(), *targets) if files}


@dataclass(frozen=True)
class BuildSettings:
    """All that decides the kernels and the plan, beside the IR."""

    targets: tuple[TargetDevice, ...]
    options: CompileOptions
    rankings: Rankings
    """The user's own tuning records."""
    _: KW_ONLY
    previous: PreviousPlan | None = None
    """The plan of the artifact that the build starts from."""
    backends: Backends = field(default_factory=open_backends)

    def toolchain(self) -> dict[str, str]:
        tools = {name: each for backend in self.backends.values() for name, each in backend.toolchain.items()}
        return {"infc": __version__} | tools | {name: version(name) for name in _KERNEL_PACKAGES}

    def key(self, cache: BuildCache) -> str:
        return digest(
            [(each.card and each.card.model_dump_json(), each.cap, each.rank) for each in self.targets],
            asdict(self.options),
            self.previous,
            {
                name: {job: each.model_dump() for job, each in jobs.items()}
                for name, jobs in self.rankings.items()
            },
            self.toolchain(),
            [backend.identity(cache) for backend in self.backends.values()],
            _code_hashes(),
        )


@dataclass(frozen=True)
class BuildInputs(BuildSettings):
    """The settings of a build from a model, with the files that it reads."""

    checkpoints: dict[str, Checkpoint]
    """By the name of the program that each becomes."""
    chat_template: Path | None
    adapters: tuple[LoraAdapter, ...] = ()

    def toolchain(self) -> dict[str, str]:
        return super().toolchain() | {name: version(name) for name in _MODEL_PACKAGES}

    def source_hash(self) -> str | None:
        """A hash of all that decides what the model computes, whatever its formats and context."""
        if self.options.weights == "random":
            return None
        model = self.checkpoints["model"]
        files = sorted(file.sha256 for file in (model.small_files | model.weight_files).values())
        adapters = [[file.sha256 for file in each.files] for each in self.adapters]
        return digest(files, adapters, self.options.rope_scaling)

    def max_packed_bytes(self) -> int:
        """A bound on the weights that the build will write, whatever formats the files hold."""
        options = self.options
        stored = sum(file.bytes for each in self.checkpoints.values() for file in each.weight_files.values())
        stored += sum(file.bytes for adapter in self.adapters for file in adapter.files)
        quant = QUANT_MIXES.get(options.quant or "", [options.quant or _WIDENED])
        named = map(FORMATS.__getitem__, (*quant, *(parse_rule(rule)[1] for rule in options.quant_override)))
        bits = max(32 * format.words / format.span for format in named)
        return int(stored * bits / _MIN_BITS) if options.weights == "copy" else 0

    def key(self, cache: BuildCache) -> str:
        linked = self.options.weights == "link"
        models = {
            program: [
                {name: file.sha256 for name, file in (each.small_files | each.weight_files).items()},
                linked and [each.folder.hub, each.folder.revision],
            ]
            for program, each in self.checkpoints.items()
        }
        return digest(
            models,
            [(each.name, [file.sha256 for file in each.files]) for each in self.adapters],
            self.chat_template and cache.describe(self.chat_template).sha256,
            super().key(cache),
        )


def _code_hashes() -> dict[str, str]:
    folders = (folder for folder in PACKAGE_FOLDER.iterdir() if folder.name not in _RUNNING_FOLDERS)
    paths = (path for folder in folders for path in folder.rglob("*.*"))
    kinds = ".py", ".j2", ".toml", ".jsonl"
    return {
        path.relative_to(PACKAGE_FOLDER).as_posix(): file_hash(path) for path in paths if path.suffix in kinds
    }

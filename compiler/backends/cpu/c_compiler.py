"""Runs the C compiler, for named instruction sets."""

import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from infc.build_cache.store import BuildCache, digest
from infc.errors import InfcError, explain_process_failure
from infc.host.processor import processor_features

# No contraction, so that a loop's vector body and its scalar tail round alike.
_FLAGS = (
    "-std=gnu11 -O3 -shared -fPIC -pthread -fvisibility=hidden -Wno-psabi "
    "-ffp-contract=off -fno-math-errno -fno-trapping-math"
)
_REMEDY = "Install GCC or Clang (Debian and Ubuntu: `apt install gcc`), or point CC at one."


@dataclass(frozen=True)
class InstructionSet:
    """A set of processor features that one library is built for."""

    name: str
    features: tuple[str, ...] = ()
    """Their names, as /proc/cpuinfo spells them."""

    @property
    def flags(self) -> list[str]:
        return [f"-m{feature.replace('_', '')}" for feature in self.features]


_AVX2 = InstructionSet("avx2", ("avx2", "fma", "f16c"))
_AVX512 = InstructionSet(
    "avx512", (*_AVX2.features, "avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512_vnni")
)


def instruction_sets(wide: bool = False) -> tuple[InstructionSet, ...]:
    """The sets that this machine's compiler can build, fastest first. `wide` is for code that multiplies bytes."""
    own = (*[_AVX512] * wide, _AVX2) if platform.machine() == "x86_64" else ()
    return (*own, InstructionSet("portable"))


def best_instruction_set(wide: bool = False) -> InstructionSet:
    """The fastest set that this machine's processor runs."""
    return next(each for each in instruction_sets(wide) if processor_features().issuperset(each.features))


class CCompiler:
    """The compiler that $CC names. Its output goes through the build cache."""

    def __init__(self) -> None:
        self.command = shlex.split(os.environ.get("CC") or "cc")
        if not self.command or shutil.which(self.command[0]) is None:
            raise InfcError(f"There is no C compiler: {shlex.join(self.command)!r} was not found. {_REMEDY}")
        self.version = self._run(["--version"], Path()).partition("\n")[0]

    @property
    def identity(self) -> list[str]:
        """All that decides its output, and not where it is installed."""
        return [self.version, platform.machine(), *self.command[1:], _FLAGS]

    def build(self, source: str, library: Path, instructions: InstructionSet, store: BuildCache) -> None:
        def make(folder: Path) -> None:
            (folder / "library.c").write_text(source)
            # Relative names keep the folder out of the library.
            self._run([*_FLAGS.split(), *instructions.flags, "library.c", "-o", "library.so", "-lm"], folder)

        with store.entry("kernels", digest(self.identity, instructions.features, source), make) as folder:
            shutil.copyfile(folder / "library.so", library)

    def _run(self, arguments: list[str], folder: Path) -> str:
        done = subprocess.run(
            [*self.command, *arguments], cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            advice = explain_process_failure(done.returncode, done.stderr) or _REMEDY
            raise InfcError(
                f"The C compiler {self.command[0]} failed. {advice} It said:\n{done.stderr[:2000]}"
            )
        return done.stdout

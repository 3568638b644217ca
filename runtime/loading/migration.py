"""Opens an artifact to run it. One of an older format gets new kernels in the build cache, if it can."""

import logging
import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from infc.artifact.reader import Artifact
from infc.errors import DamagedArtifact, InfcError
from infc.utils.progress import Progress, silent


class _MigratedArtifact(Artifact):
    """An older artifact with new kernels. Its weights stay in the old folder, and all else is in the build cache."""

    def __init__(self, old: Artifact, built: Path) -> None:
        super().__init__(built, old.weights_from)
        self.path, self._old = old.path, old

    def path_of(self, name: str) -> Path:
        return self._old.path_of(name) if name in self.manifest.weight_files else super().path_of(name)

    def _damaged(self, problem: str) -> DamagedArtifact:
        return self._old._damaged(problem)


def open_artifact(
    path: str | os.PathLike[str],
    weights_from: Iterable[str | os.PathLike[str]] = (),
    progress: Progress = silent,
) -> Artifact:
    """Open an artifact of any format that can be run. The folder itself is never changed."""
    found = Artifact(os.fspath(path), weights_from, to_run=False)
    if not found.is_outdated or not all(map(find_spec, ("triton", "infc.compiler"))):
        found.refuse_outdated()
        return found
    from infc.compiler.rebuild import Rebuild

    version, command = found.manifest.format_version, found.migration_command
    with ExitStack() as pin:
        try:
            rebuild = Rebuild(found, progress=progress)
            _warn_once(
                f"{path} has format version {version}, so it runs with new kernels from the build cache. To keep "
                f"them in an artifact: {command}"
            )
            migrated = _MigratedArtifact(found, pin.enter_context(rebuild.in_cache()))
        except InfcError as error:
            raise InfcError(
                f"{path} has format version {version}, and its new kernels could not be made here. {error}\n"
                f"Any machine with infc's compiler can make them:\n  {command}"
            ) from None
        weakref.finalize(migrated, pin.pop_all().close)
    return migrated


@cache
def _warn_once(text: str) -> None:
    """One command may open an artifact several times."""
    logging.getLogger("infc").warning("%s", text)

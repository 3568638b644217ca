"""The results of a run: one line of JSON for each case, from which another run can go on, on any machine."""

import fcntl
import getpass
import re
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import ValidationError

from infc.errors import InfcError
from infc.files.records import FrozenModel
from infc.selftest.tasks import CheckSummary, SpeedFigure
from infc.utils.paths import expand_user
from infc.utils.text import TEXT_ENCODING

RESULTS, RECORDS, REPORT = "results.jsonl", "tuning.jsonl", "report.md"
Status = Literal["passed", "failed", "timed out", "skipped", "cut short"]
"""The time budget cuts a case short. Such a case runs again, as does one that was skipped."""
_START, _MAX_LINE_BYTES = '{"infc_result":1,', 16 << 20


class SelftestResult(FrozenModel):
    """The outcome of one case, as a line of results.jsonl."""

    infc_result: Literal[1] = 1
    name: str
    key: str
    """A hash of the code, the artifacts and the devices that it holds for."""
    status: Status
    seconds: float = 0
    message: str = ""
    checks: tuple[CheckSummary, ...] = ()
    figures: tuple[SpeedFigure, ...] = ()
    records: tuple[str, ...] = ()
    """The lines that it added to the tuning records."""

    @property
    def is_final(self) -> bool:
        return self.status not in ("skipped", "cut short")

    @property
    def is_bad(self) -> bool:
        return self.status in ("failed", "timed out")


def redacted(text: str, folders: Sequence[str | Path] = ()) -> str:
    """The text without folders, or the name of the user or the machine. A file keeps its name."""
    known = {*map(str, folders), str(Path.cwd()), expand_user("~"), sys.prefix, tempfile.gettempdir()}
    # These may hold spaces, where the pattern below would stop.
    for folder in sorted((each for each in known if len(each) > 1), key=len, reverse=True):
        text = text.replace(folder, "/…")
    text = re.sub(r"(?<=[\"'])/[^\"'\n]*/", "…/", text)
    text = re.sub(r"(?<![\w/])(?:/[^\s/\"':,()]+)+/", "…/", text)
    names = [socket.gethostname()]
    with suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "…", text)
    return text


def _read(file: BinaryIO, path: Path) -> Iterator[SelftestResult]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
        if not (text := line.decode(TEXT_ENCODING, "replace").strip()):
            continue
        try:
            yield SelftestResult.model_validate_json(text)
        except ValidationError as error:
            # A kill or a full disk leaves the start of a line, and its case runs again.
            is_cut = "EOF while parsing" in error.errors()[0]["msg"]
            if not (is_cut and _START.startswith(text[: len(_START)])):
                raise InfcError(
                    f"Line {number} of {path} is not a result of this infc. Give the {RESULTS} of an earlier run, "
                    "or choose another folder."
                ) from None


class ResultStore:
    """A folder of results, which one run has to itself. Results with another key are kept, but do not count."""

    def __init__(self, folder: Path, key: str, earlier: Path | None = None) -> None:
        self.folder, self.key, self.records = folder, key, folder / RECORDS
        carried = []
        if earlier:
            with (path := earlier / RESULTS if earlier.is_dir() else earlier).open("rb") as file:
                carried = list(_read(file, path))
        if (folder / REPORT).exists() and not (folder / RESULTS).exists():
            raise InfcError(
                f"{folder / REPORT} is not from an earlier run, and would be lost. Choose another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / RESULTS).open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InfcError(
                f"Another run is writing to {folder}. Wait for it, or choose another folder."
            ) from None
        self._file.seek(0)
        own = list(_read(self._file, folder / RESULTS))
        self._all, self._is_line_open = own, bool(self._file.tell())
        for result in carried:
            if result not in own:
                self._append(result)
        present = self._record_lines()
        if lacking := [line for result in self._all for line in result.records if line not in present]:
            with self.records.open("a") as records:
                records.write("\n" * bool(present) + "\n".join(lacking) + "\n")

    @property
    def current(self) -> dict[str, SelftestResult]:
        """The last result of each case that has this run's key, by the case's name."""
        return {result.name: result for result in self._all if result.key == self.key}

    @property
    def outdated(self) -> int:
        return len({result.name for result in self._all} - self.current.keys())

    def _record_lines(self) -> list[str]:
        return list(filter(None, self.records.read_text().splitlines())) if self.records.exists() else []

    def add(self, result: SelftestResult) -> None:
        kept = {line for each in self._all for line in each.records}
        new = tuple(line for line in self._record_lines() if line not in kept)
        self._append(result.model_copy(update={"records": new}))

    def _append(self, result: SelftestResult) -> None:
        self._file.write(b"\n" * self._is_line_open + result.model_dump_json().encode() + b"\n")
        self._file.flush()
        self._is_line_open = False
        self._all.append(result)

    def close(self) -> None:
        self._file.close()

"""Cases that end in each way that a real one can."""

import os
import signal
import sys
import time
from pathlib import Path

from infc.selftest.tasks import CaseSkipped, CheckSummary, SpeedFigure


def case(ctx, how, marks=None):
    yield SpeedFigure("kernel", "before", 1e-6)
    if marks:
        # It goes on only once as many others have started.
        folder, together = Path(marks[0]), marks[1]
        (own := folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < together:
            time.sleep(0.01)
        alive = sum(Path("/proc", mark.name).exists() for mark in folder.iterdir())
        yield CheckSummary(own.name, alive, "")
    if how == "hangs":
        print("Running linear_few with 7 rows.", file=sys.stderr, flush=True)
        time.sleep(600)
    if how == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raises":
        (Path.home() / "my secret folder" / "absent.txt").read_text()
    if how == "skips":
        raise CaseSkipped("Not here.")
    yield CheckSummary("kernels", 3, "", ("linear, 7 rows",) * (how == "is wrong"))

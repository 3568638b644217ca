"""`infc serve` as a child process, on loopback."""

import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


@asynccontextmanager
async def server_process(
    artifact: Path, *options: object
) -> AsyncIterator[tuple[aiohttp.ClientSession, subprocess.Popen[str]]]:
    """A session with it, and its process."""
    command = [sys.executable, "-m", "infc", "serve", str(artifact), "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout
        try:
            url, unlimited = process.stdout.readline().strip(), aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(url, connector=unlimited) as session:
                yield session, process
        finally:
            process.terminate()


async def metrics(session: aiohttp.ClientSession, key: str = "") -> dict[tuple[str, ...], float]:
    async with session.get("/metrics", headers={"x-api-key": key}, raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def megabytes(process: int, field: str) -> float:
    """A figure of a process's memory: VmRSS is what is resident now, and VmHWM its peak."""
    return int(Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024

"""The time from starting `infc run` to its first token. Usage: python benchmarks/startup.py ARTIFACT"""

import os
import statistics
import subprocess
import sys
import tempfile
import time


def first_token_seconds(artifact: str, cache: str) -> float:
    prompt = "What is the capital of France?"
    command = [sys.executable, "-m", "infc", "run", artifact, "-p", prompt, "-n", "8"]
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | {"INFC_CACHE": cache}
    ) as process:
        assert process.stdout
        first = process.stdout.read(1)
        seconds = time.perf_counter() - began
        _, notices = process.communicate()
    if process.returncode or not first:
        raise SystemExit(notices.decode())
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        first_load, *later = (first_token_seconds(sys.argv[1], empty_cache) for _ in range(10))
    print(f"First load, which hashes the weights: {first_load:.2f} s")
    print(f"Later loads: median {statistics.median(later):.2f} s, slowest {max(later):.2f} s")

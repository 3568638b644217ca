"""What the tests of a fleet share, in this process and on a cluster."""

from concurrent.futures import ThreadPoolExecutor

import support

LONG = [
    {
        "prompt": prompt.tolist(),
        "max_tokens": 8,
        "ignore_eos": True,
        "logprobs": True,
        "temperature": 0.7,
        "seed": 3,
    }
    for prompt in support.sequences(300, 97, 20)
]
"""With a threshold of 64, the last is too short for a prefill worker."""

INTERRUPTED = [
    {"max_tokens": 300, "ignore_eos": True, "logprobs": True, "seed": index} | fields
    for index, fields in enumerate(
        (
            {"prompt": [1, 2, 3], "temperature": 1.0, "prompt_logprobs": True},
            {"prompt": [4] * 40, "temperature": 0.8, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
            {"prompt": [5, 6], "temperature": 1.0, "n": 2},
            {"prompt": [7] * 20, "temperature": 1.0, "regex": "[a-z]{2000}"},
        )
    )
]


def streams_through(engine, requests, accident, after=5):
    """Each request's deltas. The accident happens once all have had that many."""
    streams = [engine.stream(**fields) for fields in requests]
    with ThreadPoolExecutor(len(streams)) as pool:
        starts = list(pool.map(lambda stream: [next(stream) for _ in range(after)], streams))
    accident()
    return [start + list(stream) for start, stream in zip(starts, streams, strict=True)]


def workers(engine):
    return {worker.name: worker for worker in engine.statistics().workers}


def wait_for_restart(engine, name, restarts=1):
    support.wait_until(lambda: (worker := workers(engine)[name]).statistics and worker.restarts == restarts)

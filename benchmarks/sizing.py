"""An estimate of what more machines give, by arithmetic. Nothing here is measured on a card or on a network.

Each machine has one RTX 4090, at the shares of its bandwidth and arithmetic that the planner assumes. The model is a
dense 32B in q4_k with fp8 KV. The overheads are those that `cluster.py overheads` measured over loopback.
"""

from harness.script import print_heading, print_row
from infc.artifact.step import MAX_SEQUENCES
from infc.targets.catalog import cards

PARAMETERS, WEIGHT_BYTES, ROW_BYTES, KV_BYTES = 32e9, 18.4e9, 4 * 5120, 64 * 2 * 8 * (128 + 4)
"""The last two are for each token: what passes between two stages, and what the cache holds."""
HOP_SECONDS, CALL_SECONDS, TOKEN_SECONDS, HANDOVER_BYTES_PER_SECOND = 1.37e-3, 0.25e-3, 31e-6, 414e6
SHARE_OF_LINK, STREAMS, PROMPT = 0.9, 16, 4000

CARD = cards()["rtx4090"]
STEP_SECONDS = WEIGHT_BYTES / CARD.throughput.bytes_per_second
PROMPT_RATE = CARD.throughput.operations_per_second / (2 * PARAMETERS)


def token_latency(machines: int, link: float, rows: int) -> float:
    return STEP_SECONDS + (machines > 1) * machines * (HOP_SECONDS + rows * ROW_BYTES / link)


def staged_rate(machines: int, link: float) -> float:
    """A step is in flight for each stage, and the engine's thread starts each on every stage."""
    rows = min(STREAMS, MAX_SEQUENCES // machines)
    return rows / max(token_latency(machines, link, rows) / machines, machines * CALL_SECONDS)


def row(machines: int, gigabits: int) -> list[object]:
    link, alone = SHARE_OF_LINK * gigabits * 1e9 / 8, STREAMS / STEP_SECONDS
    gains = (
        STEP_SECONDS / token_latency(machines, link, 1),
        staged_rate(machines, link) / alone,
        min(machines, link / ROW_BYTES / PROMPT_RATE),
        min(machines, 1 / TOKEN_SECONDS / alone),
    )
    handover = PROMPT * KV_BYTES / min(link, HANDOVER_BYTES_PER_SECOND)
    minutes = (machines - 1) * WEIGHT_BYTES / link / 60
    apart = (f"{handover:.1f} s", f"{minutes:.1f} min") if machines > 1 else ("", "")
    return [machines, gigabits if machines > 1 else "any", *(f"{gain:.1f}" for gain in gains), *apart]


def main() -> None:
    print(
        f"One machine: {1 / STEP_SECONDS:.0f} tokens a second for one stream, {STREAMS / STEP_SECONDS:.0f} for "
        f"{STREAMS}, and {PROMPT / PROMPT_RATE:.1f} seconds for a prompt of {PROMPT:,}.\n"
    )
    print_heading(
        "Machines | Gb/s | Stages: one stream | Stages: many streams | Stages: prompts | Replicas "
        "| Handing over a prompt | Sending the replicas' weights"
    )
    for machines, gigabits in (1, 100), *((count, speed) for count in (4, 32) for speed in (1, 10, 100)):
        print_row(*row(machines, gigabits))


if __name__ == "__main__":
    main()

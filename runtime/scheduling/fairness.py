"""Whose turn it is, among the requests that wait to start and among the prompts that are being read."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from infc.runtime.scheduling.sequence import Sequence

PATIENCE = 3
"""Short prompts pass a tenant's oldest one this many times in a row. Each becomes the oldest, so all end."""

Line = list[Sequence]


def lines_of(sequences: Iterable[Sequence], share: Callable[[str | None], float]) -> list[Line]:
    """One line for each priority and tenant, in the order of service: the tenant with the least share first."""
    lines: defaultdict[tuple[int, str | None], Line] = defaultdict(list)
    for sequence in sequences:
        lines[sequence.priority, sequence.tenant].append(sequence)
    return sorted(
        lines.values(), key=lambda line: (line[0].priority, share(line[0].tenant), _oldest(line).arrival)
    )


def _oldest(line: Line) -> Sequence:
    return min(line, key=lambda sequence: sequence.arrival)


def take_next(line: Line) -> Sequence:
    """An answer that was interrupted, else the shortest prompt, unless the oldest has been passed enough."""
    if (oldest := _oldest(line)).passed >= PATIENCE:
        return oldest
    return min(line, key=lambda each: (len(each.tokens) == each.prompt_length, each.gap, each.arrival))


def note_turn(line: Line, served: Sequence) -> None:
    oldest = _oldest(line)
    oldest.passed = 0 if oldest is served else oldest.passed + 1


class FairShare:
    """The seconds of prompt reading that each tenant has had. Idle time earns no credit."""

    def __init__(self) -> None:
        self.seconds: dict[str | None, float] = {}

    def keep_only(self, active: set[str | None]) -> None:
        if active != self.seconds.keys():
            least = min((self.seconds[tenant] for tenant in active & self.seconds.keys()), default=0.0)
            self.seconds = {tenant: self.seconds.get(tenant, least) for tenant in active}

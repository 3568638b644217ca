"""The order of service, among the sequences that wait for admission and among those in prefill."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from infc.runtime.scheduling.sequence import Sequence

MAX_OVERTAKES = 3
"""Short prompts overtake a tenant's oldest one this many times in a row. Each becomes the oldest, so all end."""

Queue = list[Sequence]


def queues_of(sequences: Iterable[Sequence], share: Callable[[str | None], float]) -> list[Queue]:
    """One queue for each priority and tenant. Within a priority, the tenant with the smallest share is first."""
    queues: defaultdict[tuple[int, str | None], Queue] = defaultdict(list)
    for sequence in sequences:
        queues[sequence.priority, sequence.tenant].append(sequence)
    return sorted(
        queues.values(), key=lambda queue: (queue[0].priority, share(queue[0].tenant), _oldest(queue).arrival)
    )


def _oldest(queue: Queue) -> Sequence:
    return min(queue, key=lambda sequence: sequence.arrival)


def next_in(queue: Queue) -> Sequence:
    """A preempted answer, else the shortest prompt, unless the oldest has been overtaken often enough."""
    if (oldest := _oldest(queue)).times_overtaken >= MAX_OVERTAKES:
        return oldest
    return min(
        queue, key=lambda each: (len(each.tokens) == each.prompt_length, each.num_unscheduled, each.arrival)
    )


def record_turn(queue: Queue, served: Sequence) -> None:
    oldest = _oldest(queue)
    oldest.times_overtaken = 0 if oldest is served else oldest.times_overtaken + 1


class FairShare:
    """The seconds of prefill that each tenant has had. Idle time earns no credit."""

    def __init__(self) -> None:
        self.seconds: dict[str | None, float] = {}

    def keep_only(self, active: set[str | None]) -> None:
        if active != self.seconds.keys():
            lowest = min((self.seconds[tenant] for tenant in active & self.seconds.keys()), default=0.0)
            self.seconds = {tenant: self.seconds.get(tenant, lowest) for tenant in active}

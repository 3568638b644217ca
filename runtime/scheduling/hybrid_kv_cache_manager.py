"""The roster of a model with windows or recurrent states, whose sequences hold only the tail of their past.

Such a model can resume only where that tail was kept: at a page's end, with the window's pages before it and the
state there. These points are published under the keys of the pages: at a prompt's landmarks, at its end and at
intervals, where prompts are seen to part, and where a sequence stops.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from infc.artifact.schema.caches import CacheKind
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache, TieredCacheGroup
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager, reusable_pages
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence, StateSlots

_LEAST_INTERVAL, _MOST_INTERVALS = 2048 // PAGE_TOKENS, 8
_PATIENCE = 16
_Need = tuple[TieredCache, int]
"""A pool, and the number of the page whose key is wanted there."""


@dataclass
class _Held:
    marks: set[int]
    """The points to publish, in pages."""
    skipped: int = 0
    window: "array[int]" = field(default_factory=lambda: array("i"))
    """The window's pages, after the skipped ones."""
    states: dict[int, int] = field(default_factory=dict)
    """Slots by the tokens that they have seen. One at a page's end is never written again."""
    spare: list[int] = field(default_factory=list)
    """Slots for the next step's states."""
    is_looking: bool = True
    goal: int = 0
    claimed: dict[_Need, int] = field(default_factory=dict)
    """What has been found so far of the point that it is going to."""
    leader: tuple[Sequence, int] | None = None
    """Another sequence that is on its way to a point of this one's."""
    refusals: int = 0

    def marks_inside(self, first: int, end: int) -> list[int]:
        counts = (mark * PAGE_TOKENS for mark in self.marks) if end - first > 1 else ()
        return sorted(count for count in counts if first < count < end)


class HybridKVCacheManager(KVCacheManager):
    def __init__(
        self, tiers: TieredCache, max_batch: int, other_pools: dict[CacheKind, TieredCache], reach: int
    ) -> None:
        window, states = other_pools.get("window"), other_pools.get("state")
        # A sequence keeps its state, and that of its last page's end.
        super().__init__(tiers, min(max_batch, states.pool.size // 2) if states else max_batch)
        self.other_pools, self.window, self.reach, self.states = other_pools, window, reach, states
        self._all = [tiers, *other_pools.values()]
        self.moves = TieredCacheGroup(self._all)
        self.held: dict[Sequence, _Held] = {}

    def remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        for tiers in self._all[1:] if spoiled else ():
            tiers.forget(sequence.keys)
        super().remove(sequence, spoiled)

    def _has_room(self, newcomer: Sequence) -> bool:
        shares = (min(pages_for(len(each.tokens)) + 1, self.reach + 2) for each in (*self.running, newcomer))
        return not (self.window and self.running) or sum(shares) <= self.window.pool.size

    # Finding the furthest point.

    def _begin(self, sequence: Sequence) -> None:
        last = (sequence.prompt_length - 1) // PAGE_TOKENS
        interval = max(_LEAST_INTERVAL, 1 << (last // _MOST_INTERVALS).bit_length())
        landmarks = (count // PAGE_TOKENS for count in sequence.landmarks)
        self.held[sequence] = _Held({last, *landmarks, *range(interval, last, interval)})
        self._attach(sequence)
        for other in self.running:
            if other is not sequence and other.computed < other.prompt_length:
                self._pair(*sorted((sequence, other), key=lambda each: each.rank))

    def _pair(self, leader: Sequence, follower: Sequence) -> None:
        """Of two prompts that start alike, one reads that part for both. The best in rank never waits."""
        both = range(min(reusable_pages(follower), len(leader.keys)))
        shared = bisect_left(both, True, key=lambda index: leader.keys[index] != follower.keys[index])
        held, marks, tokens = self.held[follower], self.held[leader].marks, shared * PAGE_TOKENS
        is_coming = leader.scheduled < tokens or (shared in marks and leader.computed < tokens)
        if is_coming and follower.scheduled < tokens and shared > (held.leader[1] if held.leader else 0):
            marks.add(shared)
            held.leader, held.is_looking = (leader, shared), True

    def needs_computing(self, sequence: Sequence) -> bool:
        return not self.held[sequence].is_looking

    def skip_cached(self, prompts: list[Sequence]) -> list[Sequence]:
        looking = [each for each in prompts if self.held[each].is_looking and not each.flights]
        # Every hit is held before any page is taken for a restore.
        for sequence in looking:
            self._attach(sequence)
        for sequence in looking:
            held = self.held[sequence]
            if held.is_looking and not held.leader and not self._fetch(sequence):
                # Steps that are on their way give back what they have borrowed.
                held.refusals += 1
                if held.refusals < _PATIENCE and any(each.flights for each in self.running):
                    continue
                self._claim(sequence, lambda tiers, key: key in tiers.pool.by_key)
        return list(filter(self.needs_computing, prompts))

    def _attach(self, sequence: Sequence) -> None:
        held = self.held[sequence]
        if held.leader and held.leader[0].running and held.leader[0].computed < held.leader[1] * PAGE_TOKENS:
            return
        held.leader = None
        self._claim(sequence, TieredCache.holds)

    def tail(self, point: int) -> Iterator[_Need]:
        if self.states:
            yield self.states, point - 1
        if self.window:
            yield from ((self.window, index) for index in range(max(0, point - self.reach), point))

    def _needs(self, sequence: Sequence, point: int) -> list[_Need]:
        pages = range(sequence.scheduled // PAGE_TOKENS, point)
        return [*((self.tiers, index) for index in pages), *self.tail(point)] if pages else []

    def _claim(self, sequence: Sequence, has: Callable[[TieredCache, bytes], bool]) -> None:
        """Hold what the devices have of the furthest point, and move there if that is all of it."""
        held, keys = self.held[sequence], sequence.keys
        first = end = sequence.scheduled // PAGE_TOKENS
        while end < reusable_pages(sequence) and has(self.tiers, keys[end]):
            end += 1
        points = (
            point
            for point in range(end, first, -1)
            if all(has(tiers, keys[at]) for tiers, at in self.tail(point))
        )
        held.goal = next(points, 0)
        needs = self._needs(sequence, held.goal)
        for tiers, index in needs:
            if (tiers, index) not in held.claimed and keys[index] in tiers.pool.by_key:
                held.claimed[tiers, index] = tiers.share(keys[index])
        if all(map(held.claimed.__contains__, needs)):
            # An earlier prompt parted from this one there, so a later one may too.
            held.marks.add(end)
            self._move_to_goal(sequence, needs)

    def _fetch(self, sequence: Sequence) -> bool:
        held = self.held[sequence]
        missing = [need for need in self._needs(sequence, held.goal) if need not in held.claimed]
        lists = (
            (tiers, [sequence.keys[index] for own, index in missing if own is tiers]) for tiers in self._all
        )
        return all([tiers.fetch(keys[: 2 * MAX_COPIES]) for tiers, keys in lists if keys])  # noqa: C419

    def _move_to_goal(self, sequence: Sequence, needs: list[_Need]) -> None:
        held = self.held[sequence]
        if needs:
            found = {
                tiers: [held.claimed.pop(need) for need in needs if need[0] is tiers] for tiers in self._all
            }
            self._let_go(sequence, held.skipped + len(held.window), list(held.states))
            self._skip(sequence, found[self.tiers])
            if self.window:
                held.skipped, held.window = max(0, held.goal - self.reach), array("i", found[self.window])
            if self.states:
                [held.states[sequence.computed]] = found[self.states]
        self._stop_looking(sequence)

    def _stop_looking(self, sequence: Sequence) -> None:
        held = self.held[sequence]
        for (tiers, _), page in held.claimed.items():
            tiers.pool.release(page)
        for tiers in self._all[1:]:
            tiers.release([], sequence.keys)
        held.claimed, held.is_looking = {}, False

    # Growing.

    def lacking(self, decoders: list[Sequence]) -> list[Sequence]:
        def lacks(sequence: Sequence) -> bool:
            held, page = self.held[sequence], sequence.scheduled // PAGE_TOKENS
            no_window = self.window and held.skipped + len(held.window) == page
            return bool(len(sequence.pages) == page or no_window or (self.states and not held.spare))

        return [each for each in decoders if each.scheduled % PAGE_TOKENS == 0 and lacks(each)]

    def grow(self, sequence: Sequence, tokens: int, preempting: bool = True) -> int:
        held, tokens = self.held[sequence], super().grow(sequence, tokens, preempting)
        while self.window and (room := (held.skipped + len(held.window)) * PAGE_TOKENS) < tokens:
            # A long chunk borrows pages for a step, but not those that the others will need.
            is_own = len(held.window) < self.reach + 2
            may_take = is_own or self.window.pool.available > len(self.running)
            if not (may_take and self._make_room(self.window, sequence, preempting and is_own)):
                tokens = room
                break
            held.window.append(self.window.take())
        return self._grow_states(self.states, sequence, tokens, preempting) if self.states else tokens

    def _grow_states(self, states: TieredCache, sequence: Sequence, tokens: int, preempting: bool) -> int:
        """A chunk that starts at a page's end needs a slot, and so does each mark inside it, or it ends there."""
        held, first = self.held[sequence], sequence.scheduled
        own = first % PAGE_TOKENS == 0
        if own and tokens > first and not held.spare:
            if not self._make_room(states, sequence, preempting):
                return first
            held.spare.append(states.take())
        for needed, count in enumerate(held.marks_inside(first, min(tokens, len(sequence.tokens))), own + 1):
            if len(held.spare) < needed:
                if not states.pool.available:
                    return count
                held.spare.append(states.take())
        return tokens

    def grow_drafts(self, sequence: Sequence, count: int) -> int:
        """Each draft's state has a slot of its own, so that any of them can become the sequence's."""
        count, spare = super().grow_drafts(sequence, count), self.held[sequence].spare
        if not self.states:
            return count
        own = sequence.scheduled % PAGE_TOKENS == 0
        while len(spare) < own + count and self.states.pool.available > 1:
            spare.append(self.states.take())
        return min(count, len(spare) - own)

    def _make_room(self, tiers: TieredCache, sequence: Sequence, preempting: bool) -> bool:
        while not tiers.pool.available:
            if (
                not preempting
                or any(each.flights for each in self.running)
                or not self._preempt_for(sequence, tiers)
            ):
                return False
        return True

    # Steps.

    def start(self, work: ScheduledChunk) -> ScheduledChunk:
        sequence, first, end, _, draft, _ = work
        held = self.held[sequence]
        source, saves = held.states.get(first, 0), []
        if self.states:
            saves = [(count, held.spare.pop()) for count in held.marks_inside(first, end)]
            saves.append((end, held.states.pop(first) if first % PAGE_TOKENS else held.spare.pop()))
            saves += [(end + count, held.spare.pop()) for count in range(1, len(draft.tokens) + 1)]
            held.states.update(saves)
        return super().start(work._replace(tail=StateSlots((held.skipped, held.window[:]), source, saves)))

    def _landed(self, work: ScheduledChunk) -> None:
        sequence, held, computed = work.sequence, self.held[work.sequence], work.sequence.computed
        if computed // PAGE_TOKENS == work.first // PAGE_TOKENS and not work.draft.tokens:
            return
        for mark in held.marks:
            if work.first < mark * PAGE_TOKENS <= computed:
                self._publish(sequence, mark)
        kept = self._last_point(sequence) * PAGE_TOKENS, computed
        unwanted = [
            count for count in held.states if count not in kept and (count < computed or work.draft.tokens)
        ]
        self._let_go(sequence, computed // PAGE_TOKENS - self.reach, unwanted)

    def _last_point(self, sequence: Sequence) -> int:
        if not self.states:
            return sequence.computed // PAGE_TOKENS
        ends = (
            count
            for count in self.held[sequence].states
            if count % PAGE_TOKENS == 0 and count <= sequence.computed
        )
        return max(ends, default=0) // PAGE_TOKENS

    def _publish(self, sequence: Sequence, point: int) -> None:
        held = self.held[sequence]
        for tiers, index in (
            self.tail(point) if 0 < point <= len(sequence.keys) and not sequence.spoiled else ()
        ):
            if tiers is self.window and index >= held.skipped:
                tiers.pool.publish(held.window[index - held.skipped], sequence.keys[index])
            elif tiers is self.states and point * PAGE_TOKENS in held.states:
                tiers.pool.publish(held.states[point * PAGE_TOKENS], sequence.keys[index])

    def _let_go(self, sequence: Sequence, first_kept: int, states: list[int]) -> None:
        """What was never published is free at once, so the pools' memory is used again before more is touched."""
        held, keys = self.held[sequence], sequence.keys
        if self.window and (count := first_kept - held.skipped) > 0:
            self.window.release(held.window[:count], keys[held.skipped : first_kept])
            held.skipped, held.window = first_kept, held.window[count:]
        for seen in states:
            assert self.states
            point = seen // PAGE_TOKENS
            self.states.release([held.states.pop(seen)], keys[point - 1 : point] * (seen % PAGE_TOKENS == 0))

    def _release(self, sequence: Sequence) -> None:
        held = self.held[sequence]
        self._publish(sequence, self._last_point(sequence))
        self._stop_looking(sequence)
        self._let_go(sequence, held.skipped + len(held.window), list(held.states))
        if self.states:
            self.states.release(held.spare, [])
        del self.held[sequence]
        super()._release(sequence)

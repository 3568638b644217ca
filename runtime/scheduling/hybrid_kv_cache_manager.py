"""The KV cache manager of a model with sliding windows or recurrent states, which forget most of their past.

Such a model can resume only at a checkpoint: a page's end for which the window's pages and the state were kept.
Checkpoints are counted in pages, and published under the pages' keys. They are made where the prompt suggests, at
its end and at intervals, where prompts are seen to diverge, and where a sequence stops.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

from infc.artifact.schema.caches import CacheKind
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager, Lookup, reusable_pages
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence, StateSlots

_MIN_INTERVAL, _MAX_INTERVALS = 2048 // PAGE_TOKENS, 8
_MAX_FETCH_RETRIES = 16
_Need = tuple[TieredCache, int]
"""A cache, and the number of the page whose key is wanted there."""


@dataclass
class _HybridState:
    """What one sequence holds of the window and state caches, and how far its prefix lookup has come."""

    checkpoints: set[int]
    skipped: int = 0
    window: "array[int]" = field(default_factory=lambda: array("i"))
    """The window's pages, after the skipped ones."""
    states: dict[int, int] = field(default_factory=dict)
    """Slots by the tokens that they have seen. One at a page's end is never written again."""
    spare: list[int] = field(default_factory=list)
    """Slots for the next step's states."""
    in_lookup: bool = True
    goal: int = 0
    claimed: dict[_Need, int] = field(default_factory=dict)
    """What the lookup has found so far of the checkpoint that is its `goal`."""
    leader: tuple[Sequence, int] | None = None
    """Another sequence that is computing its way to a checkpoint of this one's."""
    fetch_retries: int = 0

    def checkpoints_inside(self, start: int, end: int) -> list[int]:
        counts = (checkpoint * PAGE_TOKENS for checkpoint in self.checkpoints) if end - start > 1 else ()
        return sorted(count for count in counts if start < count < end)


class HybridKVCacheManager(KVCacheManager):
    def __init__(self, caches: dict[CacheKind, TieredCache], max_batch: int, lookback: int) -> None:
        """`lookback` is how many earlier pages the window reaches."""
        self.window, self.states, self.lookback = caches.get("window"), caches.get("state"), lookback
        # A sequence keeps its state, and that of its last page's end.
        super().__init__(caches, min(max_batch, self.states.pool.size // 2) if self.states else max_batch)
        self.held: dict[Sequence, _HybridState] = {}

    def _has_room(self, candidate: Sequence) -> bool:
        sequences = *self.running, candidate
        shares = (min(pages_for(len(each.tokens)) + 1, self.lookback + 2) for each in sequences)
        return not (self.window and self.running) or sum(shares) <= self.window.pool.size

    # Looking up the furthest checkpoint.

    def _on_admit(self, sequence: Sequence) -> None:
        last = (sequence.prompt_length - 1) // PAGE_TOKENS
        interval = max(_MIN_INTERVAL, 1 << (last // _MAX_INTERVALS).bit_length())
        hinted = (count // PAGE_TOKENS for count in sequence.checkpoints)
        self.held[sequence] = _HybridState({last, *hinted, *range(interval, last, interval)})
        self._attach(sequence)
        for other in self.running:
            if other is not sequence and other.num_computed < other.prompt_length:
                self._share_prefill(*sorted((sequence, other), key=lambda each: each.rank))

    def _share_prefill(self, leader: Sequence, follower: Sequence) -> None:
        """Of two prompts that start alike, one prefills that part for both. The first in rank never waits."""
        both = range(min(reusable_pages(follower), len(leader.keys)))
        shared = bisect_left(both, True, key=lambda index: leader.keys[index] != follower.keys[index])
        held, checkpoints, tokens = self.held[follower], self.held[leader].checkpoints, shared * PAGE_TOKENS
        is_coming = leader.num_scheduled < tokens or (shared in checkpoints and leader.num_computed < tokens)
        if is_coming and follower.num_scheduled < tokens and shared > (held.leader[1] if held.leader else 0):
            checkpoints.add(shared)
            held.leader, held.in_lookup = (leader, shared), True

    def needs_computing(self, sequence: Sequence) -> bool:
        return not self.held[sequence].in_lookup

    def skip_cached(self, prompts: list[Sequence]) -> list[Sequence]:
        in_lookup = [each for each in prompts if self.held[each].in_lookup and not each.steps_in_flight]
        # Every hit is held before any page is taken for a restore.
        for sequence in in_lookup:
            self._attach(sequence)
        for sequence in in_lookup:
            held = self.held[sequence]
            if held.in_lookup and not held.leader and not self._fetch(sequence):
                # Steps in flight give back what they have borrowed.
                held.fetch_retries += 1
                if held.fetch_retries < _MAX_FETCH_RETRIES and self._has_steps_in_flight():
                    continue
                self._claim(sequence, lambda cache, key: key in cache.pool.by_key)
        return list(filter(self.needs_computing, prompts))

    def _attach(self, sequence: Sequence) -> None:
        held = self.held[sequence]
        leader, point = held.leader or (None, 0)
        if leader and leader.running and leader.num_computed < point * PAGE_TOKENS:
            return
        held.leader = None
        self._claim(sequence, TieredCache.holds)

    def checkpoint_needs(self, point: int) -> Iterator[_Need]:
        if self.states:
            yield self.states, point - 1
        if self.window:
            yield from ((self.window, index) for index in range(max(0, point - self.lookback), point))

    def _needs(self, sequence: Sequence, point: int) -> list[_Need]:
        pages = range(sequence.num_scheduled // PAGE_TOKENS, point)
        return [*((self.cache, index) for index in pages), *self.checkpoint_needs(point)] if pages else []

    def _claim(self, sequence: Sequence, has: Lookup) -> None:
        """Hold what the devices have of the furthest checkpoint, and move there if that is all of it."""
        held, keys = self.held[sequence], sequence.keys
        start = sequence.num_scheduled // PAGE_TOKENS
        end, held.goal = self.find_checkpoint(keys, start, reusable_pages(sequence), has)
        needs = self._needs(sequence, held.goal)
        for cache, index in needs:
            if (cache, index) not in held.claimed and keys[index] in cache.pool.by_key:
                held.claimed[cache, index] = cache.share(keys[index])
        if all(map(held.claimed.__contains__, needs)):
            # An earlier prompt diverged from this one there, so a later one may too.
            held.checkpoints.add(end)
            self._move_to_goal(sequence, needs)

    def _fetch(self, sequence: Sequence) -> bool:
        held = self.held[sequence]
        missing = [need for need in self._needs(sequence, held.goal) if need not in held.claimed]
        is_coming = True
        for cache in self.caches.values():
            if keys := [sequence.keys[index] for own, index in missing if own is cache]:
                is_coming &= cache.fetch(keys[: 2 * MAX_COPIES])
        return is_coming

    def _move_to_goal(self, sequence: Sequence, needs: list[_Need]) -> None:
        held = self.held[sequence]
        if needs:
            found = {
                cache: [held.claimed.pop(need) for need in needs if need[0] is cache]
                for cache in self.caches.values()
            }
            self._free(sequence, held.skipped + len(held.window), list(held.states))
            self._skip(sequence, found[self.cache])
            if self.window:
                held.skipped = max(0, held.goal - self.lookback)
                held.window = array("i", found[self.window])
            if self.states:
                [held.states[sequence.num_computed]] = found[self.states]
        self._end_lookup(sequence)

    def _end_lookup(self, sequence: Sequence) -> None:
        held = self.held[sequence]
        for (cache, _), page in held.claimed.items():
            cache.pool.release(page)
        for cache in filter(None, (self.window, self.states)):
            cache.release([], sequence.keys)
        held.claimed, held.in_lookup = {}, False

    # Allocating.

    def without_room(self, decodes: list[Sequence]) -> list[Sequence]:
        def lacks(sequence: Sequence) -> bool:
            held, page = self.held[sequence], sequence.num_scheduled // PAGE_TOKENS
            no_window = self.window and held.skipped + len(held.window) == page
            return bool(len(sequence.pages) == page or no_window or (self.states and not held.spare))

        return [each for each in decodes if each.num_scheduled % PAGE_TOKENS == 0 and lacks(each)]

    def allocate(self, sequence: Sequence, tokens: int, preempting: bool = True) -> int:
        held, tokens = self.held[sequence], super().allocate(sequence, tokens, preempting)
        while self.window and (room := (held.skipped + len(held.window)) * PAGE_TOKENS) < tokens:
            # A long chunk borrows pages for a step, but not those that the others will need.
            is_own = len(held.window) < self.lookback + 2
            may_take = is_own or self.window.pool.available > len(self.running)
            if not (may_take and self._make_room(self.window, sequence, preempting and is_own)):
                tokens = room
                break
            held.window.append(self.window.take())
        return self._allocate_states(self.states, sequence, tokens, preempting) if self.states else tokens

    def _allocate_states(self, states: TieredCache, sequence: Sequence, tokens: int, preempting: bool) -> int:
        """A chunk that starts at a page's end needs a slot, and so does each checkpoint inside it, or it ends there."""
        held, start = self.held[sequence], sequence.num_scheduled
        own = start % PAGE_TOKENS == 0
        if own and tokens > start and not held.spare:
            if not self._make_room(states, sequence, preempting):
                return start
            held.spare.append(states.take())
        inside = held.checkpoints_inside(start, min(tokens, len(sequence.tokens)))
        for needed, count in enumerate(inside, own + 1):
            if len(held.spare) < needed:
                if not states.pool.available:
                    return count
                held.spare.append(states.take())
        return tokens

    def allocate_drafts(self, sequence: Sequence, count: int) -> int:
        """Each draft's state has a slot of its own, so that any of them can become the sequence's."""
        count, spare = super().allocate_drafts(sequence, count), self.held[sequence].spare
        if not self.states:
            return count
        own = sequence.num_scheduled % PAGE_TOKENS == 0
        while len(spare) < own + count and self.states.pool.available > 1:
            spare.append(self.states.take())
        return min(count, len(spare) - own)

    def _make_room(self, cache: TieredCache, sequence: Sequence, preempting: bool) -> bool:
        while not cache.pool.available:
            if not preempting or self._has_steps_in_flight() or not self._preempt_for(sequence, cache):
                return False
        return True

    def _has_steps_in_flight(self) -> bool:
        return any(each.steps_in_flight for each in self.running)

    # Steps.

    def mark_scheduled(self, chunk: ScheduledChunk) -> ScheduledChunk:
        sequence, start, end, _, draft, _ = chunk
        held = self.held[sequence]
        source, saves = held.states.get(start, 0), []
        if self.states:
            saves = [(count, held.spare.pop()) for count in held.checkpoints_inside(start, end)]
            saves.append((end, held.states.pop(start) if start % PAGE_TOKENS else held.spare.pop()))
            saves += [(end + count, held.spare.pop()) for count in range(1, len(draft.tokens) + 1)]
            held.states.update(saves)
        slots = StateSlots((held.skipped, held.window[:]), source, saves)
        return super().mark_scheduled(chunk._replace(slots=slots))

    def _complete_slots(self, chunk: ScheduledChunk) -> None:
        sequence, held, computed = chunk.sequence, self.held[chunk.sequence], chunk.sequence.num_computed
        if computed // PAGE_TOKENS == chunk.start // PAGE_TOKENS and not chunk.draft.tokens:
            return
        for checkpoint in held.checkpoints:
            if chunk.start < checkpoint * PAGE_TOKENS <= computed:
                self._publish(sequence, checkpoint)
        kept = self._last_point(sequence) * PAGE_TOKENS, computed
        unwanted = [
            count for count in held.states if count not in kept and (count < computed or chunk.draft.tokens)
        ]
        self._free(sequence, computed // PAGE_TOKENS - self.lookback, unwanted)

    def _last_point(self, sequence: Sequence) -> int:
        if not self.states:
            return sequence.num_computed // PAGE_TOKENS
        ends = (count for count in self.held[sequence].states if count % PAGE_TOKENS == 0)
        return max((end for end in ends if end <= sequence.num_computed), default=0) // PAGE_TOKENS

    def _publish(self, sequence: Sequence, point: int) -> None:
        held = self.held[sequence]
        is_valid = 0 < point <= len(sequence.keys) and not sequence.invalid
        for cache, index in self.checkpoint_needs(point) if is_valid else ():
            if cache is self.window and index >= held.skipped:
                cache.pool.publish(held.window[index - held.skipped], sequence.keys[index])
            elif cache is self.states and point * PAGE_TOKENS in held.states:
                cache.pool.publish(held.states[point * PAGE_TOKENS], sequence.keys[index])

    def _free(self, sequence: Sequence, first_kept: int, states: list[int]) -> None:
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
        self._end_lookup(sequence)
        self._free(sequence, held.skipped + len(held.window), list(held.states))
        if self.states:
            self.states.release(held.spare, [])
        del self.held[sequence]
        super()._release(sequence)

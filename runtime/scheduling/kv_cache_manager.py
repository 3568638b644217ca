"""Decides which sequences run, and which KV pages each of them holds."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, takewhile

from infc.artifact.schema.caches import CacheKind
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.cache.keys import extend_keys
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache, TieredCacheGroup
from infc.runtime.scheduling.fairness import next_in, queues_of, record_turn
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence

Lookup = Callable[[TieredCache, bytes], bool]
"""Says whether a cache has a key."""


class KVCacheManager:
    """Admits sequences and allocates their pages. When pages run out, it preempts the one of lowest priority.

    Each sequence must fit the pool alone, so the one of highest priority always makes progress.
    """

    def __init__(self, caches: dict[CacheKind, TieredCache], max_batch: int) -> None:
        self.caches, self.cache, self.max_batch = caches, caches["pages"], max_batch
        self.pool = self.cache.pool
        self.transfers = TieredCacheGroup(list(caches.values())) if len(caches) > 1 else self.cache
        """The copies between tiers, of all the caches."""
        self.waiting: dict[Sequence, None] = {}
        self.running: list[Sequence] = []
        self.stopping: set[Sequence] = set()
        """Sequences that have stopped running, and keep their pages until their last step completes."""
        self.preemptions = 0
        self.may_admit = False
        self._computing: set[bytes] = set()
        """The pages that steps in flight will fill."""
        self._arrivals = count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, self.waiting[sequence], self.may_admit = next(self._arrivals), None, True

    def remove(self, sequence: Sequence, invalidate: bool = False) -> None:
        """Take out a sequence that has ended or is paused. With `invalidate`, its pages leave the prefix cache."""
        if invalidate:
            for cache in self.caches.values():
                cache.forget(sequence.keys)
            sequence.invalid = True
        self.waiting.pop(sequence, None)
        self.may_admit = True
        if sequence.running:
            self._stop(sequence)

    def admit(self) -> None:
        """Start the waiting sequences that fit. Their pages are only reserved, and allocated as they compute."""
        self.may_admit = False
        tenants = Counter(sequence.tenant for sequence in self.running)
        # A new sequence leaves a page for each running sequence, or it would soon be preempted.
        reserved = sum(1 + max(0, pages_for(len(each.tokens)) - len(each.pages)) for each in self.running)
        while self.waiting:
            queue = queues_of(self.waiting, tenants.__getitem__)[0]
            if len(self.running) == self.max_batch and not self._victim_for(queue[0]):
                return
            if (candidate := next_in(queue)) in self.stopping:
                return
            hits = takewhile(self.pool.by_key.__contains__, candidate.keys[: reusable_pages(candidate)])
            shared = sum(self.pool.by_key[key] in self.pool.holders for key in hits)
            needed = pages_for(len(candidate.tokens)) - shared
            fits = reserved + needed <= self.pool.available and self._has_room(candidate)
            if len(self.running) == self.max_batch or not fits:
                if not self.stopping and (victim := self._victim_for(candidate)):
                    self._preempt(victim)
                    self.admit()
                return
            record_turn(queue, candidate)
            del self.waiting[candidate]
            self.running.append(candidate)
            candidate.running, candidate.times_overtaken = True, 0
            self.cache.pin(candidate.keys[: reusable_pages(candidate)])
            self._on_admit(candidate)
            tenants[candidate.tenant] += 1
            reserved += 1 + pages_for(len(candidate.tokens)) - len(candidate.pages)

    def checkpoint_needs(self, point: int) -> Iterator[tuple[TieredCache, int]]:
        """What else it takes to resume after that many pages: other caches, and the page whose key each needs."""
        return iter(())

    def find_checkpoint(self, keys: list[bytes], start: int, limit: int, has: Lookup) -> tuple[int, int]:
        """Where the run of cached pages from `start` ends, and the last point in it to resume at, or 0."""
        misses = (index for index in range(start, limit) if not has(self.cache, keys[index]))
        end = next(misses, max(start, limit))
        for point in range(end, start, -1):
            if all(has(cache, keys[index]) for cache, index in self.checkpoint_needs(point)):
                return end, point
        return end, 0

    def _has_room(self, candidate: Sequence) -> bool:
        """Whether it fits the other caches."""
        return True

    def _on_admit(self, sequence: Sequence) -> None:
        self._attach(sequence)

    def _victim_for(self, candidate: Sequence) -> Sequence | None:
        """A sequence of a later priority, or of a tenant that would still have as many running as the candidate's."""
        if not self.running:
            return None
        victim, tenants = self._next_victim()
        theirs = victim.priority, tenants[victim.tenant] - 1
        return victim if theirs > (candidate.priority, tenants[candidate.tenant]) else None

    def _next_victim(self) -> tuple[Sequence, Counter[str | None]]:
        """The busiest tenant's latest sequence, within the last priority. It is first in rank only if it is alone."""
        tenants = Counter(sequence.tenant for sequence in self.running)
        victim = max(self.running, key=lambda each: (each.priority, tenants[each.tenant], each.arrival))
        return victim, tenants

    def skip_cached(self, prompts: list[Sequence]) -> list[Sequence]:
        """Move each prompt past its cached pages, and return those that have no more of them coming."""
        # Every hit is held before any page is taken for a restore.
        for sequence in prompts:
            if not sequence.steps_in_flight:
                self._attach(sequence)
        return [each for each in prompts if self.needs_computing(each) and not self._fetch(each)]

    def needs_computing(self, sequence: Sequence) -> bool:
        """Whether its next page is neither on the devices nor about to be completed by another sequence."""
        index = sequence.num_scheduled // PAGE_TOKENS
        if index >= reusable_pages(sequence):
            return True
        return sequence.keys[index] not in self._computing and sequence.keys[index] not in self.pool.by_key

    def _attach(self, sequence: Sequence) -> None:
        indexes = range(sequence.num_scheduled // PAGE_TOKENS, reusable_pages(sequence))
        keys = map(sequence.keys.__getitem__, indexes)
        if found := list(map(self.cache.share, takewhile(self.pool.by_key.__contains__, keys))):
            self._skip(sequence, found)

    def _skip(self, sequence: Sequence, found: list[int]) -> None:
        """Move past cached pages, of which the first replaces the one that it was filling."""
        start = sequence.num_scheduled // PAGE_TOKENS
        while len(sequence.pages) > start:
            self.pool.release(sequence.pages.pop())
        sequence.pages.extend(found)
        sequence.num_scheduled = sequence.num_computed = len(sequence.pages) * PAGE_TOKENS
        sequence.num_draft_computed = min(sequence.num_draft_computed, start * PAGE_TOKENS)
        skipped = max(0, min(sequence.num_computed, sequence.prompt_length) - sequence.max_computed)
        sequence.num_cached = min(sequence.num_cached + skipped, sequence.max_cached)
        sequence.max_computed = max(sequence.max_computed, sequence.num_computed)
        self.may_admit = True

    def _fetch(self, sequence: Sequence) -> bool:
        index = sequence.num_scheduled // PAGE_TOKENS
        keys = sequence.keys[index : min(index + 2 * MAX_COPIES, reusable_pages(sequence))]
        return bool(keys) and self.cache.fetch(keys)

    def without_room(self, decodes: list[Sequence]) -> list[Sequence]:
        """The sequences that have no room for their next token."""
        return [each for each in decodes if each.num_scheduled == len(each.pages) * PAGE_TOKENS]

    def allocate(self, sequence: Sequence, tokens: int, preempting: bool = True) -> int:
        """Take pages for that many tokens, and return how many there are now pages for."""
        while len(sequence.pages) * PAGE_TOKENS < tokens:
            if self.pool.available:
                sequence.pages.append(self.cache.take())
            elif not (preempting and self._preempt_for(sequence, self.cache)):
                return len(sequence.pages) * PAGE_TOKENS
        return tokens

    def allocate_drafts(self, sequence: Sequence, count: int) -> int:
        """Return how many draft tokens there is room for. A draft is not worth preempting another sequence."""
        return self.allocate(sequence, len(sequence.tokens) + count, preempting=False) - len(sequence.tokens)

    def _preempt_for(self, sequence: Sequence, cache: TieredCache) -> bool:
        victim, _ = self._next_victim()
        if victim is sequence or self.stopping or cache.arriving:
            return False
        self._preempt(victim)
        return True

    def mark_scheduled(self, chunk: ScheduledChunk) -> ScheduledChunk:
        sequence, start, end, _, draft, _ = chunk
        sequence.num_scheduled = end + len(draft.tokens)
        sequence.steps_in_flight += 1
        if end - start > 1:
            self._computing.update(sequence.keys[start // PAGE_TOKENS : end // PAGE_TOKENS])
        return chunk

    def complete(self, chunk: ScheduledChunk, accepted: int) -> None:
        """Publish the pages that a chunk has filled, now that every stage has run it and its tokens are known."""
        sequence, start, end, _, draft, slots = chunk
        sequence.num_computed = computed = end + accepted
        if draft.tokens:
            sequence.num_scheduled = computed
        if computed > sequence.max_computed:
            sequence.max_computed = computed
        if computed // PAGE_TOKENS > start // PAGE_TOKENS:
            extend_keys(sequence.keys, sequence.cache_seed, sequence.tokens)
            for index in range(start // PAGE_TOKENS, min(computed // PAGE_TOKENS, len(sequence.keys))):
                self._computing.discard(sequence.keys[index])
                if not sequence.invalid:
                    self.pool.publish(sequence.pages[index], sequence.keys[index])
            self.may_admit |= end - start > 1
        if slots:
            self._complete_slots(chunk)
        self.leave_step(sequence)

    def discard(self, chunk: ScheduledChunk) -> None:
        """Undo a chunk whose results are not used. Its sequence resumes from the pages of earlier steps."""
        sequence, start, end, *_ = chunk
        self._computing.difference_update(sequence.keys[start // PAGE_TOKENS : end // PAGE_TOKENS])
        if sequence.running:
            self._preempt(sequence)
        self.leave_step(sequence)

    def _complete_slots(self, chunk: ScheduledChunk) -> None:
        """Publish and free the windows and states of a hybrid model."""

    def leave_step(self, sequence: Sequence) -> None:
        """Note that one of its steps is over, or was scheduled ahead and will never run."""
        sequence.steps_in_flight -= 1
        if not sequence.running and not sequence.steps_in_flight:
            self._release(sequence)

    def _preempt(self, victim: Sequence) -> None:
        """Its full pages stay cached, so it resumes from whichever tier they have reached by then."""
        self.preemptions += 1
        self.waiting[victim] = None
        self._stop(victim)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.running = False
        self.stopping.add(sequence)
        if not sequence.steps_in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.stopping.remove(sequence)
        self.cache.release(sequence.pages, sequence.keys)
        del sequence.pages[:]
        sequence.num_scheduled = sequence.num_computed = sequence.num_draft_computed = 0
        self.may_admit = True


def reusable_pages(sequence: Sequence) -> int:
    """The pages that may come from the cache. The last token is always computed, for its logits."""
    return 0 if sequence.wants_prompt_logits else (len(sequence.tokens) - 1) // PAGE_TOKENS

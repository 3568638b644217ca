"""Which sequences run, and which pages each of them holds."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, takewhile

from infc.artifact.schema.caches import CacheKind
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.runtime.cache.keys import extend_keys
from infc.runtime.cache.tiers import MAX_COPIES, TieredCache, TieredCacheGroup
from infc.runtime.scheduling.fairness import lines_of, note_turn, take_next
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence


class KVCacheManager:
    """Every sequence must fit the empty pool. Then the best in rank can always go on."""

    def __init__(self, tiers: TieredCache, max_batch: int) -> None:
        self.tiers, self.pool, self.max_batch = tiers, tiers.pool, max_batch
        self.other_pools: dict[CacheKind, TieredCache] = {}
        self.moves: TieredCache | TieredCacheGroup = tiers
        """Of all its pools."""
        self.waiting: dict[Sequence, None] = {}
        self.running: list[Sequence] = []
        self.leaving: set[Sequence] = set()
        """Sequences that have stopped running, and keep their pages until their last step lands."""
        self.preemptions = 0
        self.may_admit = False
        self._computing: set[bytes] = set()
        """The pages that steps on their way will complete."""
        self._arrivals = count()

    @property
    def pools(self) -> dict[CacheKind, TieredCache]:
        return {"pages": self.tiers, **self.other_pools}

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, self.waiting[sequence], self.may_admit = next(self._arrivals), None, True

    def remove(self, sequence: Sequence, spoiled: bool = False) -> None:
        """The one way out, for finished, failed and cancelled sequences alike."""
        if spoiled:
            self.tiers.forget(sequence.keys)
            sequence.spoiled = True
        self.waiting.pop(sequence, None)
        self.may_admit = True
        if sequence.running:
            self._stop(sequence)

    def admit(self) -> None:
        """Pages are only promised here. A sequence takes them as it computes."""
        self.may_admit = False
        tenants = Counter(sequence.tenant for sequence in self.running)
        # A newcomer leaves a page for each running sequence, or it would soon be preempted.
        promised = sum(1 + max(0, pages_for(len(each.tokens)) - len(each.pages)) for each in self.running)
        while self.waiting:
            line = lines_of(self.waiting, tenants.__getitem__)[0]
            if len(self.running) == self.max_batch and not self._victim_for(line[0]):
                return
            if (newcomer := take_next(line)) in self.leaving:
                return
            hits = takewhile(self.pool.by_key.__contains__, newcomer.keys[: reusable_pages(newcomer)])
            needed = pages_for(len(newcomer.tokens)) - sum(
                self.pool.by_key[key] in self.pool.holders for key in hits
            )
            fits = promised + needed <= self.pool.available and self._has_room(newcomer)
            if len(self.running) == self.max_batch or not fits:
                if not self.leaving and (victim := self._victim_for(newcomer)):
                    self._preempt(victim)
                    self.admit()
                return
            note_turn(line, newcomer)
            del self.waiting[newcomer]
            self.running.append(newcomer)
            newcomer.running, newcomer.passed = True, 0
            self.tiers.pin(newcomer.keys[: reusable_pages(newcomer)])
            self._begin(newcomer)
            tenants[newcomer.tenant] += 1
            promised += 1 + pages_for(len(newcomer.tokens)) - len(newcomer.pages)

    def tail(self, point: int) -> Iterator[tuple[TieredCache, int]]:
        """What else it takes to resume after that many pages: other pools, and the pages whose keys they need."""
        return iter(())

    def _has_room(self, newcomer: Sequence) -> bool:
        """In any other pools."""
        return True

    def _begin(self, sequence: Sequence) -> None:
        self._attach(sequence)

    def _victim_for(self, newcomer: Sequence) -> Sequence | None:
        """One of a later priority, or of a tenant that would still have as many running as the newcomer's."""
        if not self.running:
            return None
        victim, tenants = self._first_to_go()
        is_behind = (victim.priority, tenants[victim.tenant] - 1) > (
            newcomer.priority,
            tenants[newcomer.tenant],
        )
        return victim if is_behind else None

    def _first_to_go(self) -> tuple[Sequence, Counter[str | None]]:
        """The latest of the busiest tenant, within the last priority. It is the best in rank only if it is alone."""
        tenants = Counter(sequence.tenant for sequence in self.running)
        return max(
            self.running, key=lambda each: (each.priority, tenants[each.tenant], each.arrival)
        ), tenants

    def skip_cached(self, prompts: list[Sequence]) -> list[Sequence]:
        """Move each prompt past its cached pages, and return those that have no more of them coming."""
        # Every hit is held before any page is taken for a restore.
        for sequence in prompts:
            if not sequence.flights:
                self._attach(sequence)
        return [each for each in prompts if self.needs_computing(each) and not self._fetch(each)]

    def needs_computing(self, sequence: Sequence) -> bool:
        """Whether its next page is neither on the devices nor about to be completed by another sequence."""
        index = sequence.scheduled // PAGE_TOKENS
        if index >= reusable_pages(sequence):
            return True
        return sequence.keys[index] not in self._computing and sequence.keys[index] not in self.pool.by_key

    def _attach(self, sequence: Sequence) -> None:
        keys = map(
            sequence.keys.__getitem__, range(sequence.scheduled // PAGE_TOKENS, reusable_pages(sequence))
        )
        if found := list(map(self.tiers.share, takewhile(self.pool.by_key.__contains__, keys))):
            self._skip(sequence, found)

    def _skip(self, sequence: Sequence, found: list[int]) -> None:
        """Past cached pages, of which the first replaces the one that it was filling."""
        first = sequence.scheduled // PAGE_TOKENS
        while len(sequence.pages) > first:
            self.pool.release(sequence.pages.pop())
        sequence.pages.extend(found)
        sequence.scheduled = sequence.computed = len(sequence.pages) * PAGE_TOKENS
        sequence.drafted = min(sequence.drafted, first * PAGE_TOKENS)
        skipped = max(0, min(sequence.computed, sequence.prompt_length) - sequence.reached)
        sequence.cached = min(sequence.cached + skipped, sequence.most_cached)
        sequence.reached = max(sequence.reached, sequence.computed)
        self.may_admit = True

    def _fetch(self, sequence: Sequence) -> bool:
        index = sequence.scheduled // PAGE_TOKENS
        keys = sequence.keys[index : min(index + 2 * MAX_COPIES, reusable_pages(sequence))]
        return bool(keys) and self.tiers.fetch(keys)

    def lacking(self, decoders: list[Sequence]) -> list[Sequence]:
        """Those that have no room for their next token."""
        return [each for each in decoders if each.scheduled == len(each.pages) * PAGE_TOKENS]

    def grow(self, sequence: Sequence, tokens: int, preempting: bool = True) -> int:
        """Take pages for that many tokens, and return how many there are now pages for."""
        while len(sequence.pages) * PAGE_TOKENS < tokens:
            if self.pool.available:
                sequence.pages.append(self.tiers.take())
            elif not (preempting and self._preempt_for(sequence, self.tiers)):
                return len(sequence.pages) * PAGE_TOKENS
        return tokens

    def grow_drafts(self, sequence: Sequence, count: int) -> int:
        """Returns how many there is room for. A guess is not worth another sequence's pages."""
        return self.grow(sequence, len(sequence.tokens) + count, preempting=False) - len(sequence.tokens)

    def _preempt_for(self, sequence: Sequence, tiers: TieredCache) -> bool:
        victim, _ = self._first_to_go()
        if victim is sequence or self.leaving or tiers.arriving:
            return False
        self._preempt(victim)
        return True

    def start(self, work: ScheduledChunk) -> ScheduledChunk:
        sequence, first, end, _, draft, _ = work
        sequence.scheduled = end + len(draft.tokens)
        sequence.flights += 1
        if end - first > 1:
            self._computing.update(sequence.keys[first // PAGE_TOKENS : end // PAGE_TOKENS])
        return work

    def land(self, work: ScheduledChunk, accepted: int) -> None:
        """Every stage has run the work, and its tokens are known. It sampled finite logits, unless it was spoiled."""
        sequence, first, end, _, draft, tail = work
        sequence.computed = computed = end + accepted
        if draft.tokens:
            sequence.scheduled = computed
        if computed > sequence.reached:
            sequence.reached = computed
        if computed // PAGE_TOKENS > first // PAGE_TOKENS:
            extend_keys(sequence.keys, sequence.seed, sequence.tokens)
            for index in range(first // PAGE_TOKENS, min(computed // PAGE_TOKENS, len(sequence.keys))):
                self._computing.discard(sequence.keys[index])
                if not sequence.spoiled:
                    self.pool.publish(sequence.pages[index], sequence.keys[index])
            self.may_admit |= end - first > 1
        if tail:
            self._landed(work)
        self.end_flight(sequence)

    def discard(self, work: ScheduledChunk) -> None:
        """For a step whose results are not used. The sequence resumes from the pages of earlier steps."""
        sequence = work.sequence
        self._computing.difference_update(sequence.keys[work.first // PAGE_TOKENS : work.end // PAGE_TOKENS])
        if sequence.running:
            self._preempt(sequence)
        self.end_flight(sequence)

    def _landed(self, work: ScheduledChunk) -> None:
        """For a roster that gives work a tail."""

    def end_flight(self, sequence: Sequence) -> None:
        """Also for the work of a finished sequence that was planned ahead, and is never run."""
        sequence.flights -= 1
        if not sequence.running and not sequence.flights:
            self._release(sequence)

    def _preempt(self, victim: Sequence) -> None:
        """Its full pages stay cached, so it resumes from whichever tier they have reached by then."""
        self.preemptions += 1
        self.waiting[victim] = None
        self._stop(victim)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.running = False
        self.leaving.add(sequence)
        if not sequence.flights:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.leaving.remove(sequence)
        self.tiers.release(sequence.pages, sequence.keys)
        del sequence.pages[:]
        sequence.scheduled = sequence.computed = sequence.drafted = 0
        self.may_admit = True


def reusable_pages(sequence: Sequence) -> int:
    """The pages that may come from the cache. The last token is always computed, for its logits."""
    return 0 if sequence.scoring else (len(sequence.tokens) - 1) // PAGE_TOKENS

"""The scheduler and the cache on a fake clock, with no tensors.

A slot of a page, like a recurrent state, holds the hash of the tenant and all tokens up to it. Steps, copies and
disk work run at random moments, in only the order that real queues promise, and each step checks all that it reads.
"""

import random
from array import array
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from infc.artifact.step import MAX_SEQUENCES, heap_words
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.cache.keys import tenant_seed
from infc.runtime.cache.tiers import TieredCache
from infc.runtime.scheduling.cost_model import CostModel
from infc.runtime.scheduling.hybrid_kv_cache_manager import HybridKVCacheManager
from infc.runtime.scheduling.kv_cache_manager import KVCacheManager
from infc.runtime.scheduling.scheduler import Scheduler, SchedulerLimits
from infc.runtime.scheduling.sequence import Draft, Sequence
from infc.targets.pools import lookback_pages


def true_seconds(load):
    """Unlike the model's first guess, in every term."""
    return (
        0.02 + 0.0004 * load.rows + 0.0011 * max(0, load.rows - 8) + 2e-7 * load.context + 5e-8 * load.pairs
    )


def marks(tenant, tokens):
    found = [hash((1, ord(tenant or " ")))]
    for token in tokens:
        found.append(hash((found[-1], token)))
    return found[1:]


def next_token(tokens):
    return (len(tokens) + tokens[-1]) % 3


@dataclass
class Task:
    """Queued work, which runs once, after the tasks that it waits for."""

    action: object
    after: list = field(default_factory=list)
    ran: bool = False

    def finish(self):
        if not self.ran:
            for task in self.after:
                task.finish()
            self.ran, self.after = True, []
            self.action()

    def done(self):
        return self.ran


class FakePool:
    """A pool's memory in every tier. It is the mover and the disk of its `tiers`."""

    def __init__(self, engine, size, slots, files):
        self.engine, self.slots, self.most_files = engine, slots, files
        self.device, self.ram, self.files, self.last_copy = {}, {}, {}, []
        self.tiers = TieredCache(size, self, self if files else None)

    def __bool__(self):
        return True

    def reserve(self, slot):
        assert slot < self.slots
        return True

    def move(self, copies, before_next_step):
        def run():
            for page, slot, to_device in copies:
                if to_device:
                    self.device[page] = self.ram[slot].copy()
                else:
                    self.ram[slot] = self.device.get(page, [None] * PAGE_TOKENS).copy()

        self.last_copy = [task := self.engine.queue(run, self.last_copy)]
        self.engine.fence += [task] * before_next_step
        return task

    def __contains__(self, key):
        return key in self.files

    def read(self, key, slot):
        def run():
            self.ram[slot] = (self.files.get(key) or [None] * PAGE_TOKENS).copy()
            return bool(self.files.get(key))

        return self.on_disk(run)

    def write(self, key, slot):
        def run():
            if key in self.files:
                self.files[key] = self.ram[slot].copy()
            return True

        if len(self.files) == self.most_files:
            self.remove(next(iter(self.files)))
        self.files[key] = None
        return self.on_disk(run)

    def touch(self, key, missing):
        self.files[key] = self.files.pop(key)

    def remove(self, key):
        self.files.pop(key, None)

    def on_disk(self, action):
        future = Future()
        self.engine.queue(lambda: future.set_result(self.engine.random.random() > 0.05 and action()), [])
        return future

    def write_and_check(self, pages, skipped, first, expected, oldest=0):
        for position in range(oldest, len(expected)):
            assert position // PAGE_TOKENS >= skipped
            page = self.device.setdefault(pages[position // PAGE_TOKENS - skipped], [None] * PAGE_TOKENS)
            if position >= first:
                page[position % PAGE_TOKENS] = expected[position]
            assert page[position % PAGE_TOKENS] == expected[position], "a page holds another's tokens"

    def assert_private(self, pages):
        pool = self.tiers.pool
        assert all(pool.holders[page] == 1 and page not in pool.key_of for page in pages), "a second writer"

    def audit(self, held):
        pool, tiers = self.tiers.pool, self.tiers
        assert all(pool.holders[page] == held.count(page) for page in held)
        assert tiers.is_moving or set(pool.holders) == set(held), "a page leaked"
        assert sorted([*pool.holders, *pool.idle, *pool._freed]) == list(range(pool._touched))
        slots = [*tiers.in_ram.values(), *tiers._free_slots, *(slot for slot, *_ in tiers._reading.values())]
        assert len(slots) == len(set(slots)) and set(slots) | set(tiers._writing) == set(range(tiers._backed))
        assert pool._touched <= pool.size


class FakeEngine:
    def __init__(
        self,
        pages,
        slots=0,
        files=0,
        max_batch=256,
        seed=0,
        drafts=False,
        checked=True,
        window=0,
        window_pages=0,
        states=0,
        **limits,
    ):
        """`window_pages` are those beyond the fewest that a pool has."""
        self.random, self.checked, self.window = random.Random(seed), checked, window
        self.loose, self.last_step, self.fence = [], [], []
        window_pages = window and min(pages, 2 * (lookback_pages(window) + 2) + window_pages)
        sizes = {"pages": pages, "window": window_pages, "state": states}
        self.pools = {kind: FakePool(self, size, slots, files) for kind, size in sizes.items() if size}
        others = {kind: pool.tiers for kind, pool in self.pools.items()}
        self.tiers = others.pop("pages")
        self.kv_manager = (
            HybridKVCacheManager(self.tiers, max_batch, others, lookback_pages(window))
            if others
            else KVCacheManager(self.tiers, max_batch)
        )
        self.moves = self.kv_manager.moves
        self.limits = SchedulerLimits(**{"step_tokens": 2048, "heap_words": 1 << 20, **limits})
        self.costs = CostModel(0.005, 0.1, 1e-6, 8)
        self.scheduler = Scheduler(self.kv_manager, self.costs, self.limits, self if drafts else None)
        self.flights, self.clock, self.steps = deque(), 0.0, 0
        self.open, self.token_times, self.ended_at, self.doomed = set(), {}, {}, set()

    def add(self, prompt, new, tenant=None, priority=0, landmarks=()):
        end = min(len(prompt) + new, self.tiers.pool.size * PAGE_TOKENS)
        sequence = Sequence(
            array("i", prompt), end, tenant_seed(b"", tenant), tenant, priority, landmarks=landmarks
        )
        self.open.add(sequence)
        self.token_times[sequence] = []
        self.kv_manager.add(sequence)
        return sequence

    def leave(self, sequence, spoiled=False):
        self.open.discard(sequence)
        self.ended_at[sequence] = self.steps
        self.kv_manager.remove(sequence, spoiled)

    # As the speculator.

    def propose(self, decoders, load, rows, budget, growing):
        drafts = {}
        for sequence in decoders:
            tokens = list(sequence.tokens)
            for _ in range(min(self.random.choice([0, 0, 2, 9]), rows, sequence.end - len(tokens) - 1)):
                tokens.append(next_token(tokens) if self.random.random() < 0.8 else 7)
                rows -= 1
            if guessed := tokens[len(sequence.tokens) :]:
                drafts[sequence] = Draft(guessed)
        return drafts

    # As the engine's thread.

    def queue(self, action, after):
        self.loose.append(task := Task(action, list(after)))
        return task

    def turn(self):
        """Says whether anything was under way."""
        for task in self.loose:
            if self.random.random() < 0.3:
                task.finish()
        self.loose = [task for task in self.loose if not task.ran]
        self.kv_manager.may_admit |= self.moves.poll()
        while len(self.flights) < self.limits.stages and (plan := self.scheduler.plan()):
            self.submit(plan)
        self.moves.flush()
        if self.checked:
            self.audit()
        if not self.flights:
            if self.moves.finish_batch():
                self.kv_manager.may_admit = True
                return True
            return self.moves.is_moving
        plan, task = self.flights.popleft()
        following = self.scheduler.plan(after=plan)
        task.finish()
        awaited = {work.sequence: next_token(work.sequence.tokens) for work in plan.work if work.answers}
        if following:
            self.submit(following, awaited)
        self.land(plan)
        return True

    def submit(self, plan, awaited=None):
        self.moves.flush()
        chunks = []
        for work in plan.work if self.checked else ():
            known = list(work.sequence.tokens[: work.end])
            known += [awaited[work.sequence]] if len(known) < work.end else []
            chunks.append(
                (
                    work.first,
                    work.tail,
                    list(work.sequence.pages),
                    marks(work.sequence.tenant, known + work.draft.tokens),
                )
            )
            self.pools["pages"].assert_private(work.sequence.pages[work.first // PAGE_TOKENS :])
            if self.window:
                skipped, pages = work.tail.window
                self.pools["window"].assert_private(pages[work.first // PAGE_TOKENS - skipped :])
            if "state" in self.pools:
                self.pools["state"].assert_private(slot for _, slot in work.tail.saves)
        rows = [work.end - work.first + len(work.draft.tokens) for work in plan.work]
        samples = [1 + len(work.draft.tokens) for work in plan.work]
        assert min(rows) > 0 and sum(rows) == plan.load.rows <= self.limits.step_tokens
        assert sum(samples) <= MAX_SEQUENCES and len({work.sequence for work in plan.work}) == len(rows)
        assert self.limits.heap_words >= sum(
            heap_words(len(work.sequence.pages), count, work.sequence.adjusted)
            for work, count in zip(plan.work, samples, strict=True)
        )

        def run():
            for first, tail, pages, expected in chunks:
                self.pools["pages"].write_and_check(pages, 0, first, expected)
                if self.window:
                    (skipped, pages), oldest = tail.window, max(0, first + 1 - self.window)
                    self.pools["window"].write_and_check(pages, skipped, first, expected, oldest)
                if "state" in self.pools:
                    states = self.pools["state"].device
                    assert not first or states[tail.state] == [expected[first - 1]], "a state is another's"
                    states.update((slot, [expected[count - 1]]) for count, slot in tail.saves)

        self.last_step = [self.queue(run, self.last_step + self.fence)]
        self.fence = []
        self.flights.append((plan, self.last_step[0]))

    def land(self, plan):
        self.steps += 1
        self.clock += (seconds := true_seconds(plan.load))
        if self.costs.is_curious(plan.load):
            self.costs.observe(plan.load, seconds * self.random.uniform(0.95, 1.05))
        for work in plan.work:
            sequence, accepted = work.sequence, 0
            if sequence in self.doomed:
                self.leave(sequence, spoiled=True)
            for guess in [*work.draft.tokens, None] if work.answers and sequence in self.open else ():
                sequence.tokens.append(next_token(sequence.tokens))
                self.token_times[sequence].append(self.clock)
                accepted += sequence.tokens[-1] == guess
                if len(sequence.tokens) == sequence.end:
                    self.leave(sequence)
                if sequence.tokens[-1] != guess or sequence not in self.open:
                    break
            self.kv_manager.land(work, accepted)

    def audit(self):
        tails = getattr(self.kv_manager, "held", {}).values()
        held = {
            "pages": [page for sequence in self.token_times for page in sequence.pages],
            "window": [page for tail in tails for page in tail.window],
            "state": [slot for tail in tails for slot in (*tail.states.values(), *tail.spare)],
        }
        for kind, pool in self.pools.items():
            claimed = [
                page for tail in tails for (tiers, _), page in tail.claimed.items() if tiers is pool.tiers
            ]
            pool.audit(held[kind] + claimed)
        assert len(self.kv_manager.running) <= self.kv_manager.max_batch

    def run_out(self):
        for _ in range(50_000):
            if not self.turn():
                break
        assert not self.open, "a request never ended"
        assert not self.kv_manager._computing
        for tiers in (pool.tiers for pool in self.pools.values()):
            assert not (tiers.pool.holders or tiers._wanted or tiers._unsaved)

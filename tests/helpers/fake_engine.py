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
from infc.targets.memory import lookback_pages


def true_seconds(shape):
    """Unlike the cost model's prior, in every term."""
    return (
        0.02
        + 0.0004 * shape.rows
        + 0.0011 * max(0, shape.rows - 8)
        + 2e-7 * shape.context
        + 5e-8 * shape.pairs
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
    """A pool's memory in every tier. It is the page copier and the disk of its `tiers`."""

    def __init__(self, engine, kind, size, slots, files):
        self.engine, self.slots, self.max_files = engine, slots, files
        self.device, self.ram, self.files, self.last_copy = {}, {}, {}, []
        self.tiers = TieredCache(kind, size, self, self if files else None, None, wake=lambda: None)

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

    def read(self, key, ram, slot):
        def run():
            self.ram[slot] = (self.files.get(key) or [None] * PAGE_TOKENS).copy()
            return bool(self.files.get(key))

        return self.on_disk(run)

    def write(self, key, ram, slot):
        def run():
            if key in self.files:
                self.files[key] = self.ram[slot].copy()
            return True

        if len(self.files) == self.max_files:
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
        assert len(slots) == len(set(slots)) and set(slots) | set(tiers._writing) == set(
            range(tiers._reserved)
        )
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
        self.pools = {kind: FakePool(self, kind, size, slots, files) for kind, size in sizes.items() if size}
        caches = {kind: pool.tiers for kind, pool in self.pools.items()}
        self.tiers = caches["pages"]
        self.kv_manager = (
            HybridKVCacheManager(caches, max_batch, lookback_pages(window))
            if len(caches) > 1
            else KVCacheManager(caches, max_batch)
        )
        self.transfers = self.kv_manager.transfers
        self.limits = SchedulerLimits(**{"step_tokens": 2048, "heap_words": 1 << 20, **limits})
        self.costs = CostModel(0.005, 0.1, 1e-6, 8)
        self.scheduler = Scheduler(self.kv_manager, self.costs, self.limits, self if drafts else None)
        self.in_flight, self.clock, self.steps = deque(), 0.0, 0
        self.open, self.token_times, self.ended_at, self.doomed = set(), {}, {}, set()

    def add(self, prompt, new, tenant=None, priority=0, checkpoints=()):
        end = min(len(prompt) + new, self.tiers.pool.size * PAGE_TOKENS)
        sequence = Sequence(
            array("i", prompt), end, tenant_seed(b"", tenant), tenant, priority, checkpoints=checkpoints
        )
        self.open.add(sequence)
        self.token_times[sequence] = []
        self.kv_manager.add(sequence)
        return sequence

    def leave(self, sequence, invalid=False):
        self.open.discard(sequence)
        self.ended_at[sequence] = self.steps
        self.kv_manager.remove(sequence, invalid)

    # As the draft planner.

    def propose(self, batch):
        drafts, rows = {}, batch.max_rows
        for sequence in batch.sequences:
            tokens = list(sequence.tokens)
            for _ in range(
                min(self.random.choice([0, 0, 2, 9]), rows, sequence.max_length - len(tokens) - 1)
            ):
                tokens.append(next_token(tokens) if self.random.random() < 0.8 else 7)
                rows -= 1
            if drafted := tokens[len(sequence.tokens) :]:
                drafts[sequence] = Draft(drafted)
        return drafts

    # As the engine core.

    def queue(self, action, after):
        self.loose.append(task := Task(action, list(after)))
        return task

    def step(self):
        """Says whether anything was under way."""
        for task in self.loose:
            if self.random.random() < 0.3:
                task.finish()
        self.loose = [task for task in self.loose if not task.ran]
        self.kv_manager.may_admit |= self.transfers.poll()
        while len(self.in_flight) < self.limits.stages and (output := self.scheduler.schedule()):
            self.submit(output)
        self.transfers.flush()
        if self.checked:
            self.audit()
        if not self.in_flight:
            if self.transfers.finish_batch():
                self.kv_manager.may_admit = True
                return True
            return self.transfers.is_moving
        output, task = self.in_flight.popleft()
        following = self.scheduler.schedule(after=output)
        task.finish()
        awaited = {
            chunk.sequence: next_token(chunk.sequence.tokens) for chunk in output.chunks if chunk.generates
        }
        if following:
            self.submit(following, awaited)
        self.update(output)
        return True

    def submit(self, output, awaited=None):
        self.transfers.flush()
        chunks = []
        for chunk in output.chunks if self.checked else ():
            known = list(chunk.sequence.tokens[: chunk.end])
            known += [awaited[chunk.sequence]] if len(known) < chunk.end else []
            chunks.append(
                (
                    chunk.start,
                    chunk.slots,
                    list(chunk.sequence.pages),
                    marks(chunk.sequence.tenant, known + chunk.draft.tokens),
                )
            )
            self.pools["pages"].assert_private(chunk.sequence.pages[chunk.start // PAGE_TOKENS :])
            if self.window:
                skipped, pages = chunk.slots.window
                self.pools["window"].assert_private(pages[chunk.start // PAGE_TOKENS - skipped :])
            if "state" in self.pools:
                self.pools["state"].assert_private(slot for _, slot in chunk.slots.saves)
        rows = [chunk.end - chunk.start + len(chunk.draft.tokens) for chunk in output.chunks]
        samples = [1 + len(chunk.draft.tokens) for chunk in output.chunks]
        assert min(rows) > 0 and sum(rows) == output.shape.rows <= self.limits.step_tokens
        assert sum(samples) <= MAX_SEQUENCES and len({chunk.sequence for chunk in output.chunks}) == len(rows)
        assert self.limits.heap_words >= sum(
            heap_words(len(chunk.sequence.pages), count, chunk.sequence.num_adjusted)
            for chunk, count in zip(output.chunks, samples, strict=True)
        )

        def run():
            for first, slots, pages, expected in chunks:
                self.pools["pages"].write_and_check(pages, 0, first, expected)
                if self.window:
                    (skipped, pages), oldest = slots.window, max(0, first + 1 - self.window)
                    self.pools["window"].write_and_check(pages, skipped, first, expected, oldest)
                if "state" in self.pools:
                    states = self.pools["state"].device
                    assert not first or states[slots.state] == [expected[first - 1]], "a state is another's"
                    states.update((slot, [expected[count - 1]]) for count, slot in slots.saves)

        self.last_step = [self.queue(run, self.last_step + self.fence)]
        self.fence = []
        self.in_flight.append((output, self.last_step[0]))

    def update(self, output):
        self.steps += 1
        self.clock += (seconds := true_seconds(output.shape))
        if self.costs.should_measure(output.shape):
            self.costs.observe(output.shape, seconds * self.random.uniform(0.95, 1.05))
        for chunk in output.chunks:
            sequence, accepted = chunk.sequence, 0
            if sequence in self.doomed:
                self.leave(sequence, invalid=True)
            for drafted in [*chunk.draft.tokens, None] if chunk.generates and sequence in self.open else ():
                sequence.tokens.append(next_token(sequence.tokens))
                self.token_times[sequence].append(self.clock)
                accepted += sequence.tokens[-1] == drafted
                if len(sequence.tokens) == sequence.max_length:
                    self.leave(sequence)
                if sequence.tokens[-1] != drafted or sequence not in self.open:
                    break
            self.kv_manager.complete(chunk, accepted)

    def audit(self):
        held_states = getattr(self.kv_manager, "held", {}).values()
        held = {
            "pages": [page for sequence in self.token_times for page in sequence.pages],
            "window": [page for slots in held_states for page in slots.window],
            "state": [slot for slots in held_states for slot in (*slots.states.values(), *slots.spare)],
        }
        for kind, pool in self.pools.items():
            claimed = [
                page
                for slots in held_states
                for (tiers, _), page in slots.claimed.items()
                if tiers is pool.tiers
            ]
            pool.audit(held[kind] + claimed)
        assert len(self.kv_manager.running) <= self.kv_manager.max_batch

    def run_out(self):
        for _ in range(50_000):
            if not self.step():
                break
        assert not self.open, "a request never ended"
        assert not self.kv_manager._computing
        for tiers in (pool.tiers for pool in self.pools.values()):
            assert not (tiers.pool.holders or tiers._pinned or tiers._unsaved)

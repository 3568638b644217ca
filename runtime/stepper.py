"""The engine's thread. It keeps a step in flight for each stage, and prepares the next while they run."""

import logging
import threading
import time
from array import array
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from infc.artifact.pages import PAGE_TOKENS
from infc.artifact.step import Chunk, Sampling, Step
from infc.errors import DeviceError, InfcError, RequestError
from infc.runtime.generation import Generation, Job
from infc.runtime.mail import Letter, Mail
from infc.runtime.pipeline import Flight, Pipeline
from infc.runtime.scheduling.scheduler import Plan, Scheduler
from infc.runtime.scheduling.sequence import Sequence, Work
from infc.runtime.speculation.chooser import Chooser
from infc.runtime.speculation.drafter import Drafter

_ONLY_A_CHECK = Sampling()
"""Every chunk samples, even in mid-prompt: finite logits show that its pages are fit to be shared."""
_AWAITED = array("i", [0])
_NOT_FINITE = "The model's logits are not finite. Try a wider --quant or --kv, or check the checkpoint."


@dataclass(frozen=True)
class Statistics:
    """Counts since the start, and the state now."""

    steps: int
    steps_prepared_ahead: int
    most_steps_in_flight: int
    host_seconds: float
    """The processor time of the engine's thread, apart from its waits."""
    running: int
    waiting: int
    preemptions: int
    pages: int
    pages_in_use: int
    tokens_in_use: int
    """The tokens that the pages in use hold, with those of the steps in flight."""
    pages_cached: int
    pages_in_ram: int
    pages_restored: int
    pages_read_from_disk: int
    moving: bool
    """Whether pages are on their way between tiers."""


@dataclass(slots=True)
class _Planned:
    plan: Plan
    flight: Flight
    samples: dict[Sequence, int]
    """Each sequence's first sampled row."""
    awaited: list[tuple[int, Generation]]
    """The rows whose tokens the step before will give."""


class Stepper:
    def __init__(
        self,
        pipeline: Pipeline,
        scheduler: Scheduler,
        chooser: Chooser | None,
        drafter: Drafter | None,
        mail: Mail,
        resources: ExitStack,
    ) -> None:
        self.pipeline, self.scheduler, self.mail, self._resources = pipeline, scheduler, mail, resources
        self._chooser, self._drafter = chooser, drafter
        self._roster, self._tiers = scheduler.roster, scheduler.roster.tiers
        self._open: dict[Sequence, Generation] = {}
        self._in_flight: deque[_Planned] = deque()
        self._steps = self._steps_ahead = self._most_in_flight = 0
        self._waited = 0.0
        self.thread = threading.Thread(target=self._serve, name="infc-engine", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.mail.inbox.put(partial(self._end, InfcError("The engine is closed. Make a new Engine.")))
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _serve(self) -> None:
        with self._resources:
            try:
                # After the end, what is on its way still lands, and reaches the disk.
                while self._turn() or not self.mail.ended:
                    pass
            except Exception as fault:
                if not isinstance(fault, InfcError):
                    logging.getLogger("infc").exception("The engine failed.")
                self._end(DeviceError(f"The engine has stopped. {fault}"), orderly=False)
            while not self.mail.inbox.empty():
                self._read(self.mail.inbox.get())
            self.mail.deliver()

    def _turn(self) -> bool:
        """Land one step or wait for one event, and say whether anything was under way."""
        while not self.mail.inbox.empty():
            self._read(self.mail.inbox.get())
        if self._tiers.is_moving:
            self._roster.may_admit |= self._tiers.poll()
        while len(self._in_flight) < len(self.pipeline.stages) and (plan := self.scheduler.plan()):
            self._submit(self._prepare(plan))
        self._tiers.flush()
        self.mail.deliver()
        if self._in_flight:
            self._land_oldest()
        elif self._tiers.finish_batch():
            self._roster.may_admit = True
        elif self._open and not self._tiers.is_moving:
            assert self._roster.may_admit, "The scheduler has requests, and no work for any of them."
        elif self._tiers.is_moving or not self.mail.ended:
            self._read(self.mail.inbox.get())
        else:
            return False
        return True

    def _land_oldest(self) -> None:
        oldest = self._in_flight.popleft()
        plan = self.scheduler.plan(after=oldest.plan)
        following = plan and self._prepare(plan)
        tokens = self._wait(oldest.flight)
        if following and self._complete(following, oldest, tokens):
            self._submit(following)
            self._steps_ahead += 1
            following = None
        self._land(oldest, tokens)
        if following:
            for work in following.plan.work:
                self._roster.end_flight(work.sequence)
            self.pipeline.spare_flights.append(following.flight)

    def _wait(self, flight: Flight) -> list[int]:
        # A wait for a card spins.
        began = time.thread_time()
        tokens = flight.wait()
        self._waited += time.thread_time() - began
        return tokens

    # A step's way out.

    def _prepare(self, plan: Plan) -> _Planned:
        self._tiers.flush()
        if self._drafter and (drafting := [work for work in plan.work if work.draft.model_until]):
            self.mail.deliver()
            samplers = {work.sequence: self._open[work.sequence].sampler for work in drafting}
            self._drafter.fill(drafting, samplers, self._wait)
        chunks, samples, awaited, row, sample = [], {}, [], 0, 0
        logit_rows: list[int] = []
        for sequence, first, end, answers, (drafts, _) in plan.work:
            generation, tokens, samples[sequence] = self._open[sequence], sequence.tokens[first:end], sample
            if not tokens:
                tokens = _AWAITED
                awaited.append((row, generation))
            if answers and generation.wants_logits:
                logit_rows += range(sample, sample + len(drafts) + 1)
            how, earlier = generation.sampler.at(end) if answers else _ONLY_A_CHECK, []
            if drafts:
                tokens.extend(drafts)
                *earlier, how = (
                    how,
                    *(generation.sampler.at(end + n, drafts[:n]) for n in range(1, len(drafts) + 1)),
                )
                sample += len(drafts)
            chunks.append(Chunk(tokens, first, sequence.pages, how, earlier))
            row, sample = row + len(tokens), sample + 1
        flight = self.pipeline.flight()
        flight.prepare(Step(chunks), logit_rows)
        return _Planned(plan, flight, samples, awaited)

    def _complete(self, following: _Planned, before: _Planned, sampled: list[int]) -> bool:
        """Give a step the tokens that it awaited, and say whether it is still of use to anyone."""
        ended = 0
        for row, generation in following.awaited:
            token = sampled[before.samples[generation.sequence]]
            following.flight.fill(row, token if token > 0 else 0)
            ended += token in generation.stop_tokens
        return ended < len(following.plan.work)

    def _submit(self, planned: _Planned) -> None:
        planned.flight.submit()
        self._in_flight.append(planned)
        self._steps += 1
        self._most_in_flight = max(self._most_in_flight, len(self._in_flight))

    # And its way back.

    def _land(self, planned: _Planned, tokens: list[int]) -> None:
        logits = planned.flight.logits()
        for work, sample in zip(planned.plan.work, planned.samples.values(), strict=True):
            generation, token, accepted = self._open.get(work.sequence), tokens[sample], 0
            if generation and work.answers:
                drafts = work.draft.tokens
                generation.drafted += len(drafts)
                # Each row's token counts if the drafts before it were what their own rows chose.
                while token >= 0:
                    if is_hit := accepted < len(drafts) and token == drafts[accepted]:
                        generation.accepted += 1
                    if is_last := generation.accept(
                        token, logits[sample + accepted] if generation.wants_logits else None
                    ):
                        self._leave(generation)
                    accepted += is_hit
                    if is_last or not is_hit:
                        break
                    token = tokens[sample + accepted]
                self.mail.post(generation.job)
                if drafts and self._chooser:
                    self._chooser.learn(work, accepted)
            if token < 0:
                self._spoil(work)
            self._roster.land(work, accepted)
        if self.scheduler.costs.is_curious(planned.plan.load):
            self.scheduler.costs.observe(planned.plan.load, planned.flight.seconds())
        self.pipeline.spare_flights.append(planned.flight)

    def _spoil(self, work: Work) -> None:
        self._roster.remove(work.sequence, spoiled=True)
        if generation := self._open.get(work.sequence):
            self._fail(generation.job, RequestError(_NOT_FINITE))

    # Requests.

    def _read(self, letter: Letter) -> None:
        if callable(letter):
            letter()
            return
        order, job = letter
        if order == "start":
            for generation in job.generations:
                self._open[generation.sequence] = generation
                self._roster.add(generation.sequence)
            if self.mail.ended:
                self._fail(job, self.mail.ended)
        else:
            self._drop(job)

    def _leave(self, generation: Generation) -> None:
        """The one way out, for finished, failed and cancelled choices alike."""
        del self._open[generation.sequence]
        self._roster.remove(generation.sequence)
        self.mail.closed_one(generation.job)
        if self._chooser:
            self._chooser.leave(generation.sequence)

    def _drop(self, job: Job) -> None:
        for generation in job.generations:
            if generation.sequence in self._open:
                self._leave(generation)

    def _fail(self, job: Job, error: InfcError) -> None:
        job.unsent.append(type(error)(str(error)))
        self._drop(job)
        self.mail.post(job)

    def _end(self, reason: InfcError, orderly: bool = True) -> None:
        self.mail.end(reason)
        for job in dict.fromkeys(generation.job for generation in self._open.values()):
            if orderly:
                self._fail(job, reason)
            else:
                # The scheduler's state may be what failed.
                job.unsent.append(type(reason)(str(reason)))
                job.open = 0
                self.mail.post(job)
        self._open.clear()

    def statistics(self) -> Statistics:
        """Only on the engine's thread."""
        roster, tiers, pool = self._roster, self._tiers, self._tiers.pool
        # Shared pages are full, so only each sequence's own last pages have room, and those still being restored.
        empty = PAGE_TOKENS * len(tiers.arriving) + sum(
            PAGE_TOKENS * len(each.pages) - each.scheduled for each in (*roster.running, *roster.leaving)
        )
        return Statistics(
            steps=self._steps,
            steps_prepared_ahead=self._steps_ahead,
            most_steps_in_flight=self._most_in_flight,
            host_seconds=time.thread_time() - self._waited,
            running=len(roster.running),
            waiting=len(roster.waiting),
            preemptions=roster.preemptions,
            pages=pool.size,
            pages_in_use=len(pool.holders),
            tokens_in_use=PAGE_TOKENS * len(pool.holders) - empty,
            pages_cached=len(pool.idle),
            pages_in_ram=len(tiers.in_ram),
            pages_restored=tiers.counts["restored"],
            pages_read_from_disk=tiers.counts["read"],
            moving=tiers.is_moving,
        )

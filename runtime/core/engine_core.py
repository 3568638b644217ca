"""The engine's thread. It keeps a step in flight for each stage, and prepares the next while they run."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np

from infc.errors import DeviceError, InfcError, RequestError, WeightsChanged
from infc.runtime.core.client import Letter, Mail
from infc.runtime.core.model_runner import PreparedStep
from infc.runtime.core.statistics import Statistics, StatsCollector
from infc.runtime.executor.base import Executor, StepHandle
from infc.runtime.generation.request_state import ChoiceState, RequestState
from infc.runtime.scheduling.scheduler import Scheduler, SchedulerOutput
from infc.runtime.scheduling.sequence import ScheduledChunk, Sequence
from infc.runtime.speculation.draft_model_proposer import DraftModelProposer
from infc.runtime.speculation.policy import SpeculationPolicy

_NOT_FINITE = "The model's logits are not finite. Try a wider --quant or --kv, or check the checkpoint."


class EngineCore:
    def __init__(
        self,
        pipeline: Executor,
        scheduler: Scheduler,
        chooser: SpeculationPolicy | None,
        drafter: DraftModelProposer | None,
        mail: Mail,
        resources: ExitStack,
    ) -> None:
        self.pipeline, self.scheduler, self.mail, self._resources = pipeline, scheduler, mail, resources
        self._chooser, self._drafter = chooser, drafter
        self._roster, self._tiers = scheduler.kv_manager, scheduler.kv_manager.moves
        self._open: dict[Sequence, ChoiceState] = {}
        self._in_flight: deque[PreparedStep] = deque()
        self.tally, self.last_landing = StatsCollector(pipeline), 0.0
        self.uses_cards = any(stage.traits.reports_energy for stage in pipeline.stage_infos)
        self.busy_since: float | None = None
        """When the thread began what it is doing, unless it is waiting for requests. Any thread may look."""
        self.thread = threading.Thread(target=self._serve, name="infc-engine", daemon=True)
        self.thread.start()

    def stop_soon(self) -> None:
        self.mail.inbox.put(partial(self._end, InfcError("The engine is closed. Make a new Engine.")))

    def stop(self) -> None:
        self.stop_soon()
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
        self.busy_since = time.monotonic()
        while not self.mail.inbox.empty():
            self._read(self.mail.inbox.get())
        if self._tiers.is_moving:
            self._roster.may_admit |= self._tiers.poll()
        while len(self._in_flight) < len(self.pipeline.stage_infos) and (plan := self.scheduler.plan()):
            self._submit(self._prepare(plan))
        self._tiers.flush()
        self.mail.deliver()
        if self._in_flight:
            self._land_oldest()
        elif self._tiers.finish_batch():
            self._roster.may_admit = True
        elif self._has_work() and not self._tiers.is_moving:
            assert self._roster.may_admit, "The scheduler has requests, and no work for any of them."
        elif self._tiers.is_moving or not self.mail.ended:
            if not (self._has_work() or self.mail.ended):
                self.busy_since = None
            letter = self.mail.inbox.get()
            self.busy_since = time.monotonic()
            self._read(letter)
        else:
            return False
        return True

    def _has_work(self) -> bool:
        """A paused request is open, but neither runs nor waits."""
        return bool(self._roster.running or self._roster.waiting)

    def _land_oldest(self) -> None:
        oldest = self._in_flight.popleft()
        plan = self.scheduler.plan(after=oldest.plan)
        following = self._prepare(plan) if plan else None
        try:
            tokens = self._wait(oldest.flight)
        except WeightsChanged:
            self._start_over([oldest, *self._in_flight], following)
            return
        fate = following and following.complete(oldest, tokens)
        if following and fate == "ready":
            self._submit(following)
            self.tally.steps_ahead += 1
        self._land(oldest, tokens)
        if following and fate != "ready":
            if fate == "stale":
                self._submit(self._prepare(following.plan))
                return
            for work in following.plan.work:
                self._roster.end_flight(work.sequence)

    def _start_over(self, submitted: list[PreparedStep], prepared: PreparedStep | None) -> None:
        """These steps may have read a file in mid-write. They are computed again, if the weights are still right."""
        self._in_flight.clear()
        for planned in submitted:
            with suppress(WeightsChanged):
                planned.flight.wait()
        # Hashing a large model may take longer than a step is allowed.
        self.busy_since = None
        self.pipeline.check_weights()
        for planned in filter(None, (*submitted, prepared)):
            for work in planned.plan.work:
                self._roster.discard(work)

    def _wait(self, flight: StepHandle) -> list[int]:
        # A wait for a card spins.
        began = time.thread_time()
        tokens = flight.wait()
        self.tally.waited += time.thread_time() - began
        return tokens

    # A step's way out.

    def _prepare(self, plan: SchedulerOutput) -> PreparedStep:
        self._tiers.flush()
        if self._drafter and (drafting := [work for work in plan.work if work.draft.model_until]):
            self.mail.deliver()
            self._drafter.fill(drafting, self._open, self._wait)
        return PreparedStep(plan, self.pipeline, self._open)

    def _submit(self, planned: PreparedStep) -> None:
        planned.flight.submit()
        self._in_flight.append(planned)
        self.tally.steps += 1
        self.tally.most_in_flight = max(self.tally.most_in_flight, len(self._in_flight))

    # And its way back.

    def _land(self, planned: PreparedStep, tokens: list[int]) -> None:
        logits, self.last_landing = planned.flight.logits(), time.monotonic()
        for work, sample in zip(planned.plan.work, planned.samples.values(), strict=True):
            accepted, scored = 0, planned.scored.get(work.sequence)
            if min(tokens[scored.start : scored.stop] if scored else [tokens[sample]]) < 0:
                self._spoil(work)
            elif generation := self._open.get(work.sequence):
                if scored and work.sequence.scoring:
                    generation.score(work.first, map(logits.__getitem__, scored))
                    for sequence in generation.share_scores():
                        self._roster.add(sequence)
                if work.answers:
                    accepted = self._answer(generation, work, tokens, logits, sample)
            if work.first < (prompt := work.sequence.prompt_length):
                self.tally.computed_prompt_tokens += min(work.end, prompt) - work.first
            self._roster.land(work, accepted)
        seconds = planned.flight.stage_seconds()
        self.tally.landed(seconds)
        if self.scheduler.costs.is_curious(planned.plan.load):
            self.scheduler.costs.observe(planned.plan.load, max(seconds))

    def _answer(
        self,
        generation: ChoiceState,
        work: ScheduledChunk,
        tokens: list[int],
        logits: dict[int, np.ndarray],
        sample: int,
    ) -> int:
        """Each row's token counts if the drafts before it were what their own rows chose. Returns those drafts."""
        drafts, accepted, before = work.draft.tokens, 0, len(work.sequence.tokens)
        generation.drafted += len(drafts)
        while (token := tokens[sample + accepted]) >= 0:
            if is_hit := accepted < len(drafts) and token == drafts[accepted]:
                generation.accepted += 1
            try:
                is_last = generation.accept(
                    token, logits[sample + accepted] if generation.wants_logits else None
                )
            except RequestError as error:
                self._fail(generation.job, error)
                break
            if is_last:
                self._leave(generation)
            if generation.turned or is_last or not is_hit:
                # A token after which the answer goes on must be left for the next step to compute.
                accepted += is_hit and is_last
                break
            accepted += 1
        else:
            self._spoil(work)
        self.tally.answered(
            generation, len(work.sequence.tokens) - before, len(drafts), accepted, self.last_landing
        )
        self.mail.post(generation.job)
        if drafts and self._chooser:
            self._chooser.learn(work, accepted)
        return accepted

    def _spoil(self, work: ScheduledChunk) -> None:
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
            job.bind()
            self._open |= {each.sequence: each for each in job.choices if not each.is_finished}
            self._enqueue(job)
            if self.mail.ended:
                self._fail(job, self.mail.ended)
        elif order == "cancel":
            self._drop(job)
            job.release()
        elif order == "pause":
            for sequence in self._open_of(job):
                self._roster.remove(sequence)
        else:
            self._enqueue(job)

    def _open_of(self, job: RequestState) -> list[Sequence]:
        return [each.sequence for each in job.choices if each.sequence in self._open]

    def _enqueue(self, job: RequestState) -> None:
        """One choice scores the prompt. The others wait for its scores, and then share its pages."""
        sequences = self._open_of(job)
        scorer = next((sequence for sequence in sequences if sequence.scoring), None)
        for sequence in sequences:
            if not sequence.running and (sequence is scorer or not sequence.scoring):
                self._roster.add(sequence)

    def _leave(self, generation: ChoiceState) -> None:
        """The one way out, for finished, failed and cancelled choices alike."""
        del self._open[generation.sequence]
        self._roster.remove(generation.sequence)
        self.mail.closed_one(generation.job)
        if self._chooser:
            self._chooser.leave(generation.sequence)

    def _drop(self, job: RequestState) -> None:
        for generation in job.choices:
            if generation.sequence in self._open:
                self._leave(generation)

    def _fail(self, job: RequestState, error: InfcError) -> None:
        job.unsent.append(type(error)(str(error)))
        self._drop(job)
        self.mail.post(job)

    def _end(self, reason: InfcError, orderly: bool = True) -> None:
        self.mail.end(reason)
        reason = self.mail.ended if orderly and self.mail.ended else reason
        for job in dict.fromkeys(generation.job for generation in self._open.values()):
            if orderly:
                self._fail(job, reason)
            else:
                # The scheduler's state may be what failed.
                job.unsent.append(type(reason)(str(reason)))
                job.open = 0
                self.mail.post(job)
        self._open.clear()

    def statistics_soon(self) -> Future[Statistics]:
        return self.mail.ask(partial(self.tally.statistics, self._roster))

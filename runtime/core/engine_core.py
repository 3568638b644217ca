"""The engine's loop, which schedules a step, executes it and updates the requests with its tokens."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import numpy as np

from infc.errors import RequestError, WeightsChanged
from infc.runtime.core.client import EngineClient, InputQueue
from infc.runtime.core.model_runner import ModelRunner, PreparedStep
from infc.runtime.core.statistics import Statistics, StatsCollector
from infc.runtime.executor.base import Executor
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.request_state import ChoiceState, RequestState
from infc.runtime.scheduling.scheduler import Scheduler
from infc.runtime.scheduling.sequence import ScheduledChunk
from infc.runtime.speculation.policy import SpeculationPolicy

_NOT_FINITE = "The model's logits are not finite. Try a wider --quant or --kv, or check the checkpoint."
_Result = TypeVar("_Result")


class EngineCore(EngineClient):
    """Runs steps in this process. It keeps one in flight for each stage, and prepares the next while they run."""

    def __init__(
        self,
        processor: InputProcessor,
        max_open: int,
        executor: Executor,
        scheduler: Scheduler,
        speculation: SpeculationPolicy,
        input_queue: InputQueue,
        resources: ExitStack,
    ) -> None:
        traits = {stage.traits for stage in executor.stage_infos}
        super().__init__(processor, max_open, traits, input_queue, resources)
        self.executor, self.scheduler, self._speculation = executor, scheduler, speculation
        self.kv_manager, self._transfers = scheduler.kv_manager, scheduler.kv_manager.transfers
        self._request_of: dict[ChoiceState, RequestState] = {}
        """For each choice that is still to be answered."""
        self.stats = StatsCollector(executor, self.kv_manager)
        self.runner = ModelRunner(
            executor, self._transfers, speculation, self.stats, self._request_of, self._send_outputs
        )
        self.thread.start()

    def call(self, function: Callable[[], _Result]) -> Future[_Result]:
        """Run a function on the engine's thread, between two steps."""
        future: Future[_Result] = Future()
        with self._accepting():
            self.input_queue.put(partial(_resolve, future, function))
        return future

    def statistics(self) -> Future[Statistics]:
        return self.call(self.stats.snapshot)

    def _run_busy_loop(self) -> None:
        # After a stop, the steps and copies that are under way still finish, and reach the disk.
        while True:
            self._busy_since = time.monotonic()
            self._process_input_queue()
            if self._transfers.is_moving:
                self.kv_manager.may_admit |= self._transfers.poll()
            if not (self._step() or self._wait_for_work()):
                return

    def _step(self) -> bool:
        """Schedule, execute and update. Returns False if there was nothing to run."""
        scheduler, runner = self.scheduler, self.runner
        while runner.has_free_stage and (output := scheduler.schedule()):
            runner.execute(output)
        self._transfers.flush()
        self._send_outputs()
        if not runner.in_flight:
            return False

        # The step after the oldest is prepared while that one runs, and lacks only its sampled tokens.
        step = runner.in_flight.popleft()
        output = scheduler.schedule(after=step.output)
        ahead = runner.prepare(output) if output else None
        try:
            tokens = runner.wait(step.handle)
        except WeightsChanged:
            self._discard_steps(step, ahead)
            return True
        status = ahead and runner.submit_ahead(ahead, step, tokens)
        self._update(step, tokens)
        if output and status == "stale":
            runner.execute(output)
        elif output and status == "finished":
            for chunk in output.chunks:
                self.kv_manager.leave_step(chunk.sequence)
        return True

    def _wait_for_work(self) -> bool:
        """Wait for page copies or for a queued call. Returns False if the engine has stopped and none is due."""
        # A paused request is open, but neither runs nor waits.
        has_requests = self.kv_manager.running or self.kv_manager.waiting
        if self._transfers.finish_batch():
            self.kv_manager.may_admit = True
        elif has_requests and not self._transfers.is_moving:
            assert self.kv_manager.may_admit, "The scheduler has requests, and no work for any of them."
        elif self._stopped and not self._transfers.is_moving:
            return False
        else:
            if not (has_requests or self._stopped):
                self._busy_since = None
            call = self.input_queue.get()
            self._busy_since = time.monotonic()
            call()
        return True

    def _discard_steps(self, failed: PreparedStep, ahead: PreparedStep | None) -> None:
        """Drop the steps that may have read a file in mid-write. They run again, if the weights are still right."""
        steps = failed, *self.runner.drain(), ahead
        # Hashing a large model may take longer than a step is allowed.
        self._busy_since = None
        self.executor.check_weights()
        for step in filter(None, steps):
            for chunk in step.output.chunks:
                self.kv_manager.discard(chunk)

    # Updating the requests. A negative token says that the logits of its row were not finite.

    def _update(self, step: PreparedStep, tokens: list[int]) -> None:
        logits, self._last_step_time = step.handle.logits(), time.monotonic()
        for chunk, (choice, row) in zip(step.output.chunks, step.sampled_rows.items(), strict=True):
            accepted, prompt_rows = 0, step.prompt_rows.get(choice)
            if (min(tokens[prompt_rows.start : prompt_rows.stop]) if prompt_rows else tokens[row]) < 0:
                self._invalidate(choice)
            elif state := self._request_of.get(choice):
                if prompt_rows and choice.wants_prompt_logits:
                    choice.add_prompt_logprobs(chunk.start, map(logits.__getitem__, prompt_rows))
                    for waiting in state.share_prompt_logprobs(choice):
                        self.kv_manager.add(waiting)
                if chunk.generates:
                    accepted = self._append_tokens(state, choice, chunk, tokens, logits, row)
            if chunk.start < choice.prompt_length:
                self.stats.totals.computed_prompt_tokens += min(chunk.end, choice.prompt_length) - chunk.start
            self.kv_manager.complete(chunk, accepted)
        seconds = step.handle.stage_seconds()
        self.stats.record_step(seconds)
        if self.scheduler.costs.should_measure(step.output.shape):
            self.scheduler.costs.observe(step.output.shape, max(seconds))

    def _append_tokens(
        self,
        state: RequestState,
        choice: ChoiceState,
        chunk: ScheduledChunk,
        tokens: list[int],
        logits: dict[int, np.ndarray],
        row: int,
    ) -> int:
        """Append sampled tokens for as long as they equal the chunk's drafts. Returns the accepted drafts."""
        drafts, accepted, before = chunk.draft.tokens, 0, len(choice.tokens)
        choice.num_drafted += len(drafts)
        while (token := tokens[row + accepted]) >= 0:
            if is_hit := accepted < len(drafts) and token == drafts[accepted]:
                choice.num_accepted += 1
            try:
                delta = choice.append(token, logits[row + accepted] if choice.wants_logits else None)
            except RequestError as error:
                self._fail(state, error)
                break
            state.pending_outputs.append(delta)
            if choice.is_finished:
                self._release(choice)
                self._finish_choices(state, 1)
            if choice.mask_changed or choice.is_finished or not is_hit:
                # A token after which the answer goes on must be left for the next step to compute.
                accepted += is_hit and choice.is_finished
                break
            accepted += 1
        else:
            self._invalidate(choice)
        self.stats.record_tokens(state, choice, len(choice.tokens) - before, self._last_step_time)
        self._queue_outputs(state)
        if drafts:
            self.stats.totals.drafted_tokens += len(drafts)
            self.stats.totals.accepted_tokens += accepted
            self._speculation.observe(chunk, accepted)
        return accepted

    def _invalidate(self, choice: ChoiceState) -> None:
        self.kv_manager.remove(choice, invalidate=True)
        if state := self._request_of.get(choice):
            self._fail(state, RequestError(_NOT_FINITE))

    # Adding and removing requests.

    def _add(self, state: RequestState) -> None:
        self._request_of |= {choice: state for choice in state.choices if not choice.is_finished}
        self._resume(state)

    def _resume(self, state: RequestState) -> None:
        """One choice computes the prompt's logprobs. The others wait for those, and then share its pages."""
        choices = self._unfinished(state)
        waiting = [choice for choice in choices if choice.wants_prompt_logits][1:]
        for choice in choices:
            if not choice.running and choice not in waiting:
                self.kv_manager.add(choice)

    def _pause(self, state: RequestState) -> None:
        for choice in self._unfinished(state):
            self.kv_manager.remove(choice)

    def _remove(self, state: RequestState) -> None:
        for choice in self._unfinished(state):
            self._release(choice)

    def _unfinished(self, state: RequestState) -> list[ChoiceState]:
        return [choice for choice in state.choices if choice in self._request_of]

    def _release(self, choice: ChoiceState) -> None:
        """Every choice leaves through here, whether it finished, failed or was aborted."""
        del self._request_of[choice]
        self.kv_manager.remove(choice)
        self._speculation.release(choice)


def _resolve(future: Future[_Result], function: Callable[[], _Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

"""Runs steps through the stages, several at a time. Stages talk through pinned host memory, never by peer copies."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from infc.artifact.schema.caches import CacheKind
from infc.artifact.step import MAX_SEQUENCES, Step, token_words
from infc.files.weight_files import WeightFile, WeightFileWatcher
from infc.runtime.executor.page_copier import LocalPageCopier
from infc.runtime.executor.stage import Stage


class LocalStepHandle:
    """The host memory and the events of one step on its way."""

    def __init__(self, pipeline: "LocalExecutor") -> None:
        self._stages, self._host_array = pipeline.stages, pipeline.allocate_host
        self._watch, program = pipeline.watch, self._stages[0].placement.program
        self._kinds = bool(program.window), program.has_states
        self._table = self._host_array(4 * pipeline.table_words).view(np.int32)
        self._tokens = self._host_array(4 * MAX_SEQUENCES).view(np.int32)
        # Single words are far quicker through these than through NumPy.
        self._counts, self._inputs = self._table.data, token_words(self._table)
        self._outputs = self._tokens.data
        last = self._stages[-1]
        self._boundaries = [
            [self._host_array(pipeline.step_tokens * value.row_bytes) for value in values]
            for values in (*(stage.inputs for stage in self._stages), () if last.head else last.outputs)
        ]
        """Before each stage, and after the last."""
        self._events = [(stage.device.event(), stage.device.event()) for stage in self._stages]
        self._logits = np.empty((0, 0), np.float32)

    def prepare(self, step: Step, logit_rows: Sequence[int] = ()) -> None:
        self._expect(step.encode(self._table, *self._kinds), logit_rows)

    def take_over(self, table: np.ndarray, inputs: Sequence[np.ndarray], logit_rows: Sequence[int]) -> None:
        """Prepare a step that another machine has planned, from its table and what the stage before gave."""
        self._table[: len(table)] = table
        self._expect(len(table), logit_rows)
        for array, given in zip(self._boundaries[0], inputs, strict=True):
            array[: len(given)] = given

    def outputs(self) -> list[np.ndarray]:
        """What a stage on another machine goes on with."""
        pairs = zip(self._boundaries[-1], self._stages[-1].outputs, strict=False)
        return [array[: self._rows * value.row_bytes] for array, value in pairs]

    def _expect(self, words: int, logit_rows: Sequence[int]) -> None:
        self._words, self._logit_rows = words, logit_rows
        self._rows, _, self._samples = self._counts[:3]
        if len(logit_rows) > len(self._logits):
            rows, size = 1 << (len(logit_rows) - 1).bit_length(), self._stages[-1].outputs[1].row_bytes
            self._logits = self._host_array(rows * size).view(np.float32).reshape(rows, -1)

    def fill(self, row: int, token: int) -> None:
        self._inputs[row] = token

    def submit(self) -> None:
        table = self._table[: self._words]
        for index, (stage, (begin, end)) in enumerate(zip(self._stages, self._events, strict=True)):
            device = stage.device
            if index:
                device.wait(self._events[index - 1][1])
            begin.record()
            stage.write_table(table)
            for value, array in zip(stage.inputs, self._boundaries[index], strict=True):
                device.write(stage.address(value), array[: self._rows * value.row_bytes])
            stage.body.run(self._rows)
            if not stage.head:
                for value, array in zip(stage.outputs, self._boundaries[index + 1], strict=True):
                    device.read(stage.address(value), array[: self._rows * value.row_bytes])
            elif self._samples:
                stage.head.run(self._samples)
                tokens, logits = stage.outputs
                device.read(stage.address(tokens), self._tokens[: self._samples])
                for place, row in enumerate(self._logit_rows):
                    device.read(stage.address(logits) + row * logits.row_bytes, self._logits[place])
            end.record()

    def wait(self) -> list[int]:
        # The last stage has waited for all the others.
        self._events[-1][1].synchronize()
        self._watch.check()
        return self._outputs[: self._samples].tolist()

    def logits(self) -> dict[int, np.ndarray]:
        return dict(zip(self._logit_rows, self._logits, strict=False)) if self._logit_rows else {}

    def stage_seconds(self) -> list[float]:
        return [end.seconds_since(begin) for begin, end in self._events]


class LocalExecutor:
    def __init__(
        self,
        stages: Sequence[Stage],
        pools: Mapping[CacheKind, int],
        table_words: int,
        draft: "LocalExecutor | None" = None,
        mapped_files: Iterable[WeightFile | None] = (),
    ) -> None:
        self.watch = WeightFileWatcher(mapped_files)
        self.stages, self.pools, self.table_words, self.draft = list(stages), pools, table_words, draft
        self.pages, self.step_tokens = pools["pages"], min(stage.step_tokens for stage in stages)
        self.program, self.facts = stages[0].placement.program, [stage.facts for stage in stages]
        self.allocate_host = max(
            (stage.device for stage in stages), key=lambda device: device.is_card
        ).allocate_host
        self.spare_flights: list[LocalStepHandle] = []

    def flight(self) -> LocalStepHandle:
        return self.spare_flights.pop() if self.spare_flights else LocalStepHandle(self)

    def mover(self, slots: int, kind: CacheKind) -> LocalPageCopier:
        return LocalPageCopier(self, slots, kind)

    def check_weights(self) -> None:
        self.watch.check_again()

    def run(self, step: Step) -> list[int]:
        """One step from start to end."""
        flight = self.flight()
        flight.prepare(step)
        flight.submit()
        tokens = flight.wait()
        self.spare_flights.append(flight)
        return tokens

    def logits(self, sample: int) -> np.ndarray:
        """One row of the raw logits of the last `run`."""
        last = self.stages[-1]
        value = last.outputs[1]
        row = np.empty(value.row_bytes // 4, np.float32)
        last.device.read(last.address(value) + sample * value.row_bytes, row)
        last.device.synchronize()
        return row

    def close(self) -> None:
        stages, self.stages = self.stages, []
        self.watch.close()
        # Any queue may still use the pinned memory of another device.
        devices = dict.fromkeys(
            filter(None, (each for stage in stages for each in (stage.placement.host, stage.device)))
        )
        for device in devices:
            device.drain()
        for device in reversed(devices):
            device.close()
        for stage in (*stages, *(self.draft.stages if self.draft else ())):
            stage.mapped_files.clear()

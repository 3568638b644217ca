"""Runs a step through the stages. They talk through pinned host memory, never by peer copies."""

from collections.abc import Sequence

import numpy as np

from infc.artifact.reader import Artifact
from infc.artifact.step import MOST_SEQUENCES, Step, table_words
from infc.progress import Progress
from infc.runtime.devices.base import Device
from infc.runtime.stage import Stage


class Pipeline:
    def __init__(
        self,
        artifact: Artifact,
        placed: Sequence[tuple[tuple[int, int], Device]],
        pages: int,
        progress: Progress,
    ) -> None:
        self.pages = pages
        self.step_tokens = min(device.step_tokens for _, device in placed)
        done, total = 0, sum(artifact.manifest.program.weight_bytes(*layers) for layers, _ in placed)

        def loaded(size: int) -> None:
            nonlocal done
            progress("Loading weights", done := done + size, total)

        self.stages = [Stage(artifact, layers, device, pages, loaded) for layers, device in placed]
        pinning = max((device for _, device in placed), key=lambda device: device.is_card)
        self._table = pinning.host_array(4 * table_words(pages)).view(np.int32)
        self._tokens = pinning.host_array(4 * MOST_SEQUENCES).view(np.int32)
        self._boundaries = [
            [pinning.host_array(self.step_tokens * value.row_bytes) for value in stage.outputs]
            for stage in self.stages[:-1]
        ]

    def run(self, step: Step) -> list[int]:
        """The token chosen for each chunk that samples."""
        try:
            self._submit(step)
        except KeyboardInterrupt:
            # The next step will write to host arrays that queued copies still read.
            for stage in self.stages:
                stage.device.synchronize()
            raise
        # The last stage has waited for all the others.
        self.stages[-1].device.synchronize()
        return self._tokens[: len(step.samplings)].tolist()

    def _submit(self, step: Step) -> None:
        table, tokens = self._table[: step.encode(self._table)], len(step.tokens)
        for index, stage in enumerate(self.stages):
            stage.device.write(stage.table, table)
            if index:
                self._hand_over(self.stages[index - 1], stage, self._boundaries[index - 1], tokens)
            stage.body.run(tokens)
        if stage.head and (samples := len(step.samplings)):
            stage.head.run(samples)
            stage.device.read(stage.address(stage.outputs[0]), self._tokens[:samples])

    def _hand_over(self, sender: Stage, receiver: Stage, boundary: list[np.ndarray], tokens: int) -> None:
        parts = [
            (value, array[: tokens * value.row_bytes])
            for value, array in zip(sender.outputs, boundary, strict=True)
        ]
        for value, array in parts:
            sender.device.read(sender.address(value), array)
        if event := sender.device.signal():
            receiver.device.wait(event)
        for value, array in parts:
            receiver.device.write(receiver.address(value), array)

    def logits(self, sample: int) -> np.ndarray:
        """One row of the last step's raw logits. Nothing else takes logits off the device."""
        last = self.stages[-1]
        value = last.outputs[1]
        row = np.empty(value.row_bytes // 4, np.float32)
        last.device.read(last.address(value) + sample * value.row_bytes, row)
        last.device.synchronize()
        return row

    def close(self) -> None:
        stages, self.stages = self.stages, []
        for stage in reversed(stages):
            stage.device.close()

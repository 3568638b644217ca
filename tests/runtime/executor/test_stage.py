"""The executor's own use of its step handles."""

from contextlib import closing

import numpy as np
import pytest

import support
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.errors import InfcError
from infc.runtime.loading.loader import load_executor


def prompt_step(tokens, page=0):
    return Step((Chunk(np.array(tokens, np.int32), 0, np.array([page], np.int32), SamplingMetadata()),))


def test_steps_in_flight_keep_their_handles_and_all_others_are_used_again(cpu_artifact):
    steps = [prompt_step(tokens, page) for page, tokens in enumerate(support.sequences(5, 9, 3))]
    with closing(load_executor(Artifact(cpu_artifact), max_batch=3, threads=1)) as executor:
        expected = [(executor.run(step), executor.logits(0).tolist()) for step in steps]
        handles = set()
        for _ in range(3):
            in_flight = []
            for step in steps:
                executor.prepare(prompt_step([1, 2]))  # It is dropped.
                in_flight.append(executor.prepare(step, logit_rows=[0]))
                in_flight[-1].submit()
            assert [(each.wait(), each.logits()[0].tolist()) for each in in_flight] == expected
            handles.update(in_flight)
        assert len(handles) == len(steps)


def test_an_input_or_a_program_that_the_artifact_lacks_is_refused(cpu_artifact):
    with pytest.raises(InfcError, match=r"no program 'tower'\. It has model"):
        load_executor(Artifact(cpu_artifact), program="tower")
    with (
        closing(load_executor(Artifact(cpu_artifact), max_batch=1)) as executor,
        pytest.raises(InfcError, match=r"shapes \{\}, not \{'pixels': \(1, 4\)\}"),
    ):
        executor.run(prompt_step([1]), {"pixels": np.zeros((1, 4))})

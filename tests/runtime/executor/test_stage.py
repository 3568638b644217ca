"""Stages of several devices, and the executor's own use of its step handles."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

import support
from infc.artifact.reader import Artifact
from infc.artifact.schema.program import argument_names
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.errors import InfcError
from infc.runtime.devices.cpu.device import CpuDevice
from infc.runtime.executor.actions import CopyValues
from infc.runtime.loading.loader import load_executor, load_stages
from infc.runtime.loading.sizing import LoadPlanner


def prompt_step(tokens, page=0):
    return Step((Chunk(np.array(tokens, np.int32), 0, np.array([page], np.int32), SamplingMetadata()),))


def load_with_experts_apart(artifact, pools, undo):
    """Each stage is two CPU devices, of which the second computes the experts."""
    plans = [
        stage.model_copy(update={"experts_in_ram": tuple(range(*stage.layers))})
        for stage in artifact.manifest.program.stages
    ]
    devices = [undo.enter_context(closing(CpuDevice(artifact, 1))) for _ in plans]
    planner = LoadPlanner(artifact.manifest, 1, None, with_draft=False, scheduled=False)
    return load_stages(artifact, planner, plans, devices, pools, 1, undo)


def test_a_stage_of_two_devices_gives_the_bits_of_one_and_needs_its_copies(hybrid_artifact, monkeypatch):
    artifact, [tokens] = Artifact(hybrid_artifact), support.sequences(11)
    with closing(load_executor(artifact, max_batch=1, context=16, threads=1)) as whole:
        expected, pools = (whole.run(prompt_step(tokens)), whole.logits(0).tolist()), whole.pools
    with ExitStack() as undo:
        executor = load_with_experts_apart(artifact, pools, undo)
        assert (executor.run(prompt_step(tokens)), executor.logits(0).tolist()) == expected
        weights = argument_names(executor.program.layers[:1], "weight")
        experts = [name for name in weights if executor.program.weights[name].share < 1]
        first, second = executor.stages[0].ranks
        assert experts and not second.cache_groups
        assert all(f"weight:{name}" in second.addresses.keys() - first.addresses.keys() for name in experts)

    monkeypatch.setattr(CopyValues, "bind", lambda *arguments: lambda rows: None)
    with ExitStack() as undo:
        executor = load_with_experts_apart(artifact, pools, undo)
        executor.run(prompt_step(tokens))
        assert executor.logits(0).tolist() != expected[1]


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

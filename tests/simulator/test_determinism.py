"""Through PTX, sums have the order that they have on a card, so a step's size shows in the last bits."""

from contextlib import closing

import pytest

import support
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver

pytestmark = pytest.mark.slow
FP16_SIZES, LARGER_SIZES = (1, 2, 3, 5, 8, 9, 16, 17, 32), (33, 64, 65, 128, 129, 150)
"""Each side of every bucket's edge. In the larger steps, activations may be int8."""


def distinct_logits(artifact, sizes):
    """For the last token of one prompt, read in steps of each size: alone, and then beside a shorter one."""
    prompts, found = support.sequences(150, 40), set()
    driver = SimulatedDriver.for_artifact(artifact)
    with closing(
        load_executor(artifact, driver=driver, max_batch=2, kv_memory=1 << 20, check=False)
    ) as pipeline:
        for index, size in enumerate(sizes):
            for _, step in support.ragged_steps(prompts[: 1 + index % 2], size):
                pipeline.run(step)
            found.add(pipeline.logits(0).tobytes())
    return len(found)


@pytest.mark.parametrize(
    "target", ["h100", support.exhaustive("rtx3090,rtx5090"), support.exhaustive("rtx4090")]
)
def test_only_a_deterministic_artifact_gives_equal_bits_at_every_step_size(toy, target):
    assert distinct_logits(toy(target, deterministic=True), FP16_SIZES + LARGER_SIZES) == 1
    assert distinct_logits(toy(target), FP16_SIZES[::2]) > 1

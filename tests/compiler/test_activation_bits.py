"""By default a card's prompts take eight bits only where the weights' own error is far larger."""

from infc.artifact.reader import Artifact
from infc.compiler.planning.precision import default_activation_bits


def test_eight_bits_are_the_default_only_for_coarse_weights(cpu_artifact):
    program = Artifact(cpu_artifact).manifest.program

    def bits(usual, down=None):
        weights = {
            name: weight.model_copy(update={"format": down if down and "down" in name else usual})
            for name, weight in program.weights.items()
            if weight.format != "table"
        }
        return default_activation_bits(program.model_copy(update={"weights": program.weights | weights}))

    assert {bits(name) for name in ("f32", "bf16", "q8_0", "q6_k", "fp8", "int8_g128")} == {16}
    assert {bits(name) for name in ("q5_k", "q5_0", "q4_k", "iq4_xs", "nvfp4", "int4_g128z", "q2_k")} == {8}
    assert (bits("q4_k", down="q6_k"), bits("q8_0", down="q5_k"), bits("q8_0", down="q2_k")) == (8, 16, 8)


def test_the_manifest_has_the_default_for_its_weights(cpu_artifact, cards_artifact):
    assert [Artifact(each).manifest.activation_bits for each in (cpu_artifact, cards_artifact)] == [16, 8]

"""Programs that are not causal language models. No frontend makes one, so these tests stand in for the tracing."""

import json
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import support
from infc.artifact.reader import Artifact
from infc.artifact.schema.sources import TensorRef, WeightSource
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.build_cache.store import BuildCache
from infc.cli import infc as cli
from infc.compiler import driver
from infc.compiler.build import Build
from infc.compiler.caching.cached_build import Workspace
from infc.compiler.frontend.interface import ImportedModel, TextFiles
from infc.compiler.options import CompileOptions
from infc.compiler.planning.program import Signature
from infc.compiler.programs import compile_program
from infc.files.folders import list_files
from infc.hub.folder import ModelFolder
from infc.ir.graph import Module, Value
from infc.ir.ops.base import make_op
from infc.ir.parser import parse_module
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from infc.utils.progress import silent

TOWER = """func tower(%0: f32[T,96]) {
  %1 = slice(%0) <axis=0, start=32, stop=96> : f32[T,64]
  %2 = mul(%1, %1) : f32[T,64]
  %3 = sum(%2) : f32[T,1]
  %4 = rsqrt(%3) : f32[T,1]
  %5 = mul(%1, %4) : f32[T,64]
  %6 = weight() <name="gain", tensor="gain", dtype="f32", shape=[64]> : f32[64]
  %7 = mul(%5, %6) : f32[T,64]
  %8 = weight() <name="up", tensor="up", dtype="f32", shape=[128,64], first_row=0> : f32[128,64]
  %9 = matmul(%7, %8) : f32[T,128]
  %10 = sin(%9) : f32[T,128]
  %11 = weight() <name="down", tensor="down", dtype="f32", shape=[64,128], first_row=0> : f32[64,128]
  %12 = matmul(%10, %11) : f32[T,64]
  return %10, %12
}"""
SIGNATURE = Signature("encode", inputs=("patches",), outputs=("hidden", "features"))
_random = torch.Generator().manual_seed(0)
WEIGHTS = {
    name: scale * torch.randn(shape, generator=_random)
    for name, shape, scale in [("gain", (64,), 1), ("up", (128, 64), 1), ("down", (64, 128), 0.05)]
}
PATCHES = torch.randn((21, 96), generator=_random)


def tower_in_pytorch():
    normed = torch.nn.functional.normalize(PATCHES[:, 32:]) * WEIGHTS["gain"]
    hidden = torch.sin(normed @ WEIGHTS["up"].T)
    return {"hidden": hidden, "features": hidden @ WEIGHTS["down"].T}


def compile_tower(like, folder, options):
    """Its checkpoint is `like` another, but for the folder and the weights."""
    folder.mkdir(parents=True)
    save_file(WEIGHTS, folder / "tower.safetensors")
    sources = {name: WeightSource(tensor=TensorRef(file="tower.safetensors", name=name)) for name in WEIGHTS}
    model = ImportedModel(
        "tower", 64, parse_module(TOWER), TextFiles(()), dict.fromkeys(WEIGHTS, "f32"), sources
    )
    checkpoint = replace(like, folder=ModelFolder(folder), weight_files=list_files(folder))
    return compile_program("tower", SIGNATURE, checkpoint, model, options)


def write_artifact(inputs, programs, folder):
    folder.mkdir()
    with patch.object(driver, "trace_programs", return_value=programs), support.one_c_library():
        driver.compile_model(inputs, Workspace(folder, BuildCache(), BuildCache(), None, silent))
    return folder


def with_added_embeddings(model):
    """The decoder with a parameter, whose rows are added to its tokens' embeddings."""
    [function] = model.module.functions
    [lookup] = (op for op in function.ops if op.attributes.get("by") == "tokens")
    looked_up, given = Value(lookup.result.type), Value(lookup.result.type)
    added = (
        replace(lookup, results=(looked_up,)),
        replace(make_op("add", looked_up, given), results=lookup.results),
    )
    ops = tuple(new for op in function.ops for new in (added if op is lookup else [op]))
    return replace(
        model, module=Module((replace(function, parameters=(given,), ops=ops),), model.module.constants)
    )


@pytest.fixture(scope="module")
def tower_and_decoder(once, checkpoint):
    def build(folder):
        inputs = Build(checkpoint("llama"), "cpu,cpu").inputs
        llama, source = (
            inputs.checkpoints["model"],
            with_added_embeddings(support.read_source(checkpoint("llama"))),
        )
        programs = {
            "model": compile_program("model", Signature(inputs=("image",)), llama, source, inputs.options),
            "tower": compile_tower(llama, folder / "tower", inputs.options),
        }
        write_artifact(inputs, programs, folder / "artifact")

    return once("tower-and-decoder", build) / "artifact"


def encode(executor):
    step = Step([Chunk(np.zeros(len(PATCHES), np.int32), 0, np.zeros(2, np.int32))])
    assert executor.run(step, {"patches": PATCHES.numpy()}) == []
    return {name: executor.output(name) for name in SIGNATURE.outputs}


def test_an_encoder_runs_with_no_cache_or_sampler_and_its_output_feeds_a_decoder(tower_and_decoder):
    artifact, expected = Artifact(tower_and_decoder), tower_in_pytorch()
    with closing(load_executor(artifact, program="tower")) as tower:
        assert not tower.program.caches and tower.program.head is None
        outputs = encode(tower)
    for name, values in outputs.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5)

    [prompt], llama = support.sequences(len(PATCHES)), support.random_model(*support.FAMILIES["llama"])
    with closing(load_executor(artifact, max_batch=1)) as decoder, torch.no_grad():
        step = Step([Chunk(prompt, 0, np.arange(2, dtype=np.int32), SamplingMetadata())])
        decoder.run(step, {"image": outputs["features"]})
        embeddings = llama.get_input_embeddings()(torch.tensor(prompt)) + expected["features"]
        np.testing.assert_allclose(
            decoder.logits(0), llama(inputs_embeds=embeddings[None]).logits[0, -1], atol=2e-2
        )


def test_inspect_and_a_rebuild_take_every_program(tower_and_decoder, tmp_path):
    programs = json.loads(CliRunner().invoke(cli, ["inspect", str(tower_and_decoder), "--json"]).stdout)[
        "programs"
    ]
    assert programs == {
        "model": {"task": "generate", "inputs": ["image"], "outputs": ["tokens", "logits"]},
        "tower": {"task": "encode", "inputs": ["patches"], "outputs": ["hidden", "features"]},
    }
    assert list_files(support.compile_for_here(tower_and_decoder, output=tmp_path / "new")) == list_files(
        tower_and_decoder
    )


def test_an_encoder_takes_a_mix_of_formats(checkpoint, tmp_path):
    llama = Build(checkpoint("llama"), "cpu").inputs.checkpoints["model"]
    weights = compile_tower(llama, tmp_path / "tower", CompileOptions(quant="q4_k_m")).program.weights
    # These stand in for q4_k and q6_k in rows that 256 does not divide.
    assert {weights["up"].format, weights["down"].format} <= {"q5_0", "q8_0"}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_encoder_alone_runs_on_a_simulated_card(checkpoint, tmp_path):
    inputs = Build(checkpoint("llama"), "rtx3090", quant="f16", candidates=1, cpu_libraries=False).inputs
    programs = {"tower": compile_tower(inputs.checkpoints["model"], tmp_path / "tower", inputs.options)}
    artifact = Artifact(write_artifact(inputs, programs, tmp_path / "artifact"))
    with closing(load_executor(artifact, driver=SimulatedDriver.for_artifact(artifact))) as tower:
        outputs = encode(tower)
    for name, expected in tower_in_pytorch().items():
        np.testing.assert_allclose(outputs[name], expected, atol=5e-3)
    assert (
        "Encoder tower: patches to hidden, features."
        in CliRunner().invoke(cli, ["inspect", str(artifact.path)]).stdout
    )

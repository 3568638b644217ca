"""Real weights, from the hub."""

import os
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.compiler.backends.cuda.sass import disassemble
from infc.formats.kv_cache import pages_for
from infc.runtime.loading.loader import load_executor
from infc.simulator.driver import SimulatedDriver
from infc.targets.cuda.cubin import read_cubin
from infc.targets.experts import ExpertSizes

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
README_TARGET = "rtx4090,rtx5090"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def smol(once):
    """As the README compiles it."""

    def build(folder):
        done = support.infc_command(
            "compile", SMOL, "--target", README_TARGET, "--quant", "q5_k", "-o", folder
        )
        assert done.returncode == 0, done.stderr

    return once("smol", build)


def test_the_readme_commands_print_paris_from_an_artifact_that_is_ready_for_both_cards(smol):
    assert "Paris" in support.infc_command("run", smol, "-p", QUESTION, "-n", 100).stdout
    artifact = Artifact(smol)
    for target, capability in ("rtx4090", 89), ("rtx5090", 120):
        # One of each kind of launch.
        for launch in {
            each.name.split("_")[-1]: each for each in artifact.manifest.cards[target].launches
        }.values():
            cubin = artifact.file(launch.cubin).read_bytes()
            assert read_cubin(cubin).capability == capability
            assert "tile_rows" not in launch.config or "MMA" in disassemble(cubin)


def loaded(artifact, driver=None, **options):
    options |= {"max_batch": 1, "threads": 1, "kv_memory": 64 << 20, "check": False}
    return closing(load_executor(artifact, device="auto" if driver else "cpu", driver=driver, **options))


def each_logits(executor, tokens, prompt_length):
    """After the prompt, and after each later token, which has a step of its own."""
    pages, ends = np.arange(pages_for(len(tokens)), dtype=np.int32), range(prompt_length, len(tokens) + 1)
    for first, end in zip([0, *ends], ends, strict=False):
        executor.run(Step((Chunk(np.array(tokens[first:end], np.int32), first, pages, SamplingMetadata()),)))
        yield executor.logits(0).copy()


def logits_of(artifact, driver, tokens, prompt_length):
    with loaded(artifact, driver) as executor:
        return np.array(list(each_logits(executor, tokens, prompt_length)))


def reference_of(model, answer, length):
    """The question's tokens and the answer's first, the prompt's length, and transformers' logits from there on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    tokens = prompt + tokenizer.encode(answer)[:length]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return tokens, len(prompt), support.reference_logits(reference, tokens)[len(prompt) - 1 :]


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (SMOL, "rtx4090,rtx5090"),
        support.exhaustive(SMOL, "rtx3090,h100"),
        support.exhaustive(GRANITE, "rtx4090,rtx5090"),
        support.exhaustive(GRANITE, "rtx3090,h100"),
    ],
)
def test_simulated_cards_answer_the_question_with_logits_as_near_to_transformers_as_the_cpus(
    smol, tmp_path, model, target
):
    artifact = Artifact(
        smol
        if (model, target) == (SMOL, README_TARGET)
        else support.compile_for_here(model, target, tmp_path / "out", quant="q5_k", candidates=1)
    )
    done = support.infc_command("run", artifact.path, "--device", "simulated", "-p", QUESTION, "-n", 10)
    assert "Paris" in done.stdout, done.stderr

    tokens, length, expected = reference_of(model, done.stdout, 4)
    on_cpu, on_cards = (
        np.linalg.norm(logits_of(artifact, driver, tokens, length) - expected) / np.linalg.norm(expected)
        for driver in (None, SimulatedDriver.for_artifact(artifact))
    )
    print(f"{model}: the logits' relative error is {on_cpu:.4f} on the CPU and {on_cards:.4f} on {target}")
    # Both errors are mostly the weights' own. Each device adds the noise of its activations' rounding.
    assert on_cards <= 1.1 * on_cpu


@pytest.mark.exhaustive
def test_granites_logits_are_transformers_while_experts_in_a_cache_for_half_are_replaced(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("infc.runtime.executor.experts.runner.record_path", lambda *_: tmp_path / "heat")
    artifact = Artifact(
        support.compile_for_here(GRANITE, "rtx4090,cpu", tmp_path / "out", quant="f16", candidates=1)
    )
    tokens, length, expected = reference_of(GRANITE, "The capital of France is Paris, on the Seine.", 8)
    half = ExpertSizes.of(artifact.manifest.program, (0, 24)).whole_cache // 2
    found, held, generator = [], [], np.random.default_rng(0)
    with loaded(artifact, SimulatedDriver.for_artifact(artifact), expert_cache=half) as executor:
        # The prompt streams, and the later tokens are shared with the CPU.
        (experts := executor.stages[0].experts).break_even = length
        for logits in each_logits(executor, tokens, length):
            found.append(logits)
            # The simulator does one thing at a time, so a step would hold up the copies for many more.
            if len(found) % 2:
                experts.cache.settle()
                held.append(experts.cache.policy.slot_of.tobytes())
            # Left alone, the policy would replace experts after only a few of these steps.
            experts.cache.policy.lasting[:] = generator.random(24 * 32)
        counts = executor.expert_statistics()
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"The logits' relative errors are {errors.round(4)}, with {counts}")
    assert errors.max() < 0.02
    assert counts.hits and 0 < counts.computed_on_cpu < counts.misses and len(set(held)) == len(held)


def test_a_linked_artifact_is_small_compiles_without_the_weights_and_finds_them_by_name(smol, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    flags = "--target", "rtx4090,rtx5090", "--quant", "q5_k", "--weights", "link"
    done = support.infc_command("compile", SMOL, *flags, "-o", tmp_path / "out", env=environment)
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("hub/**/config.json")) and not list(tmp_path.glob("hub/**/*.safetensors"))
    assert sum(file.bytes for file in Artifact(tmp_path / "out").manifest.files.values()) < 50e6
    question = "-p", QUESTION, "-n", 20, "--logprobs", 0, "--speculate", "off", "--threads", 1
    linked = support.infc_command("run", tmp_path / "out", *question, "--cache-dir", tmp_path / "cache")
    assert (
        "Packing weights" in linked.stderr
        and linked.stdout == support.infc_command("run", smol, *question).stdout
    )


@pytest.mark.parametrize("name", [SMOL, GRANITE, support.exhaustive("openai-community/gpt2")])
def test_each_of_200_greedy_tokens_is_within_a_tenth_of_the_best_fp32_logit(tmp_path, name):
    text = "The history of the printing press begins in"
    with infc.Engine(support.compile_for_here(name, "cpu", tmp_path / "out"), threads=1) as engine:
        answer = engine.generate(text, max_tokens=200, ignore_eos=True)
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits = support.reference_logits(model, prompt + answer.token_ids)[len(prompt) - 1 : -1]
    shortfall = (logits.max(1) - logits[range(200), answer.token_ids]).max()
    print(f"{name}: the largest shortfall is {shortfall:.4f}")
    assert answer.usage.prompt_tokens == len(prompt) and shortfall <= 0.1

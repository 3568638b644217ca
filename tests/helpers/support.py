"""Small random models, and the ways that tests run them."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import infc
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.artifact.writer import manifest_text
from infc.compiler.backends.cpu.c_compiler import best_instruction_set
from infc.files.folders import list_files
from infc.formats.kv_cache import PAGE_TOKENS
from infc.runtime.checks.kernels import check_kernels
from infc.runtime.loading.loader import load_executor
from infc.runtime.scheduling.sequence import Draft
from infc.runtime.speculation.policy import SpeculationPolicy
from infc.selftest.checks.kernels import devices_of
from infc.targets.memory import PoolSizer
from infc.targets.records import TuningRecord
from infc.templates.jobs import templates_digest

ROOT = Path(__file__).parents[2]
VOCABULARY, CONTEXT = 300, 160
BEGIN, END_OF_TEXT, END_OF_TURN = 256, 257, 258
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Large initial weights make a wrong mask or rotation show in the logits.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": BEGIN,
    "eos_token_id": END_OF_TEXT,
    "pad_token_id": 0,
}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 40}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
FAMILIES = {
    "llama": ("llama", GROUPED),
    "llama3": ("llama", GROUPED | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "yarn": ("llama", GROUPED | {"rope_parameters": SCALED | {"rope_type": "yarn"}, "attention_bias": True}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 9}),
    "qwen2": ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 32}),
    "phi3": ("phi3", GROUPED | {"partial_rotary_factor": 0.5, "sliding_window": 30}),
    "longrope": ("phi3", GROUPED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 80}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 3}
HYBRID = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
MROPE = {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 96}
WINDOWED = GROUPED | {
    "head_dim": 16,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA4 = WINDOWED | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
DENSE = list(FAMILIES)
FAMILIES |= {
    "qwen3_5": ("qwen3_5_text", HYBRID | MROPE),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | MROPE | SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED_EXPERT),
    "qwen3_moe": ("qwen3_moe", GROUPED | EXPERTS | {"norm_topk_prob": True}),
    "mixtral": ("mixtral", LOCAL_EXPERTS | {"num_experts_per_tok": 2}),
    "gpt_oss": (
        "gpt_oss",
        WINDOWED | LOCAL_EXPERTS | {"swiglu_limit": 1.5, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    ),
    "gemma2": ("gemma2", WINDOWED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", WINDOWED | {"query_pre_attn_scalar": 16}),
    "gemma4": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4_moe": ("gemma4_text", GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    # As the small ones are: later layers share keys and values, and every layer has an embedding of its own.
    "gemma4_shared": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 5,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "initializer_range": 0.07,
        }
        | {"layer_types": ["sliding_attention"] + WINDOWED["layer_types"] * 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    ),
}


_LONG = {"max_position_embeddings": 1024}
LONG_HYBRID = (
    "qwen3_5_moe_text",
    FAMILIES["qwen3_5_moe"][1]
    | _LONG
    | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]},
)
LONG_WINDOWED = "gpt_oss", FAMILIES["gpt_oss"][1] | _LONG | {"sliding_window": 32}
STRIPPING_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>{% endif %}"
)


def random_model(model_type, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(COMMON | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        # Norms start at one and biases at zero, where leaving them out would go unseen.
        for name, parameter in model.state_dict().items():
            if (parameter.ndim == 1 or name.endswith("bias")) and parameter.is_floating_point():
                parameter += 0.3 * torch.randn_like(parameter)
            if name.endswith("q_norm.weight") and model_type == "gemma4_text":
                # Its scores have no other scale.
                parameter *= 0.3
            if name.endswith("A_log"):
                # States that last.
                parameter -= 3
    return model


def family_model(family, **changes):
    """The census's small model of a family, with the special tokens of `save_tokenizer`."""
    from harness.small_models import small_config, small_model

    return small_model(small_config(family, bos_token_id=BEGIN, eos_token_id=END_OF_TEXT, **changes))


def save_tokenizer(folder):
    """One token for each byte, and three special ones."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BEGIN)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_with_draft_head(model, folder):
    """Adds a random multi-token-prediction layer under Qwen's names, and returns it as transformers' own module."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.modeling_layers import MtpModel

    model.save_pretrained(folder)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head, tensors = MtpModel(model, 1).eval(), load_file(folder / "model.safetensors")
    names = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "post_norm": "norm",
        "mtp_block": "layers.0",
    }
    for name, tensor in head.layers[0].state_dict().items():
        tensor.copy_(torch.randn_like(tensor) * (0.3 if tensor.ndim == 1 else 0.15))
        part, _, rest = name.partition(".")
        tensors[f"mtp.{names[part]}.{rest}"] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return head


def one_c_library():
    """Builds make only the library that would be loaded here. The portable one takes twice as long."""
    return patch(
        "infc.compiler.backends.cpu.backend.instruction_sets", lambda wide: [best_instruction_set(wide)]
    )


def compile_for_here(*arguments, **options):
    with one_c_library():
        return infc.compile(*arguments, **options)


def read_source(model, **reading):
    from infc.build_cache.store import BuildCache
    from infc.compiler.frontend.interface import ReadOptions
    from infc.compiler.frontend.registry import open_model, read_model

    return read_model(
        open_model(str(model), reading.get("with_weights", True), BuildCache()), ReadOptions(**reading)
    )


def source_values(folder, source, weight):
    """The floats of a weight op, from the files in a folder."""
    from infc.weights.checkpoint_reader import CheckpointReader

    return CheckpointReader(folder.joinpath).values(source.weight_source(weight), weight.result.type.shape)


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(map(int, tokens))]), use_cache=False).logits[0].numpy()


def sequences(*lengths):
    generator = np.random.default_rng(1)
    return [generator.integers(0, 256, length, np.int32) for length in lengths]


def ragged_steps(prompts, chunk):
    """Steps that advance every prompt by `chunk` tokens, over shuffled pages, with the prompts that each holds."""
    counts = [-(-len(prompt) // PAGE_TOKENS) for prompt in prompts]
    pages = np.split(np.random.default_rng(2).permutation(sum(counts)).astype(np.int32), np.cumsum(counts))
    for first in range(0, max(map(len, prompts)), chunk):
        live = [index for index, prompt in enumerate(prompts) if len(prompt) > first]
        yield (
            live,
            Step(
                tuple(
                    Chunk(
                        prompts[index][first : first + chunk],
                        first,
                        pages[index],
                        SamplingMetadata(),
                        state=index,
                    )
                    for index in live
                )
            ),
        )


def check_artifact(artifact, driver):
    """The results of a first load's checks on each card, or without a driver on each CPU build, by its name."""
    results = {}
    for device in devices_of(artifact, driver):
        with closing(device):
            results[device.name] = list(check_kernels(artifact, device))
    return results


def without_ties(model, prompt):
    """The prompt, with other tokens wherever a router or an indexer nearly ties, as rounding would decide."""
    import torch

    topk, prompt, tied = torch.topk, prompt.copy(), []

    def watched(scores, k, *arguments, **options):
        # A group's best two are only added up, so their order does not matter.
        if k < scores.shape[-1] and scores[..., 0].numel() == len(prompt):
            rows = scores.reshape(len(prompt), -1)
            last, following = topk(rows, k + 1).values[:, -2:].T
            finite = (row[row.isfinite()] for row in rows)
            spread = torch.tensor([float(row.std()) if len(row) > 1 else 0 for row in finite])
            tied.extend(torch.nonzero(last - following < 0.02 * spread)[:, 0].tolist())
        return topk(scores, k, *arguments, **options)

    with patch.object(torch, "topk", watched), patch.object(torch.Tensor, "topk", watched):
        while reference_logits(model, prompt) is not None and tied:
            prompt[min(tied)] = (prompt[min(tied)] + 1) % 256
            tied.clear()
    return prompt


def assert_matches(artifact, model, lengths=(70, 1, 34), **placement):
    """Ragged chunks of prompts give transformers' logits."""
    prompts = [without_ties(model, prompt) for prompt in sequences(*lengths)]
    expected = [reference_logits(model, prompt) for prompt in prompts]
    with closing(load_executor(Artifact(artifact), max_batch=3, **placement)) as pipeline:
        for live, step in ragged_steps(prompts, 23):
            pipeline.run(step)
            for sample, (index, chunk) in enumerate(zip(live, step.chunks, strict=True)):
                np.testing.assert_allclose(pipeline.logits(sample), expected[index][chunk.end - 1], atol=2e-2)


def _mixed():
    """Greedy and seeded requests. Some share a prefix, some repeat themselves, and some are penalised."""
    shared, *prompts = (prompt.tolist() for prompt in sequences(40, 70, 1, 17, 33, 5, 60))
    prompts = [
        prompts[0],
        prompts[1],
        shared + prompts[2],
        shared + prompts[3],
        prompts[4] * 9,
        shared + prompts[5],
    ]
    extras = [{}, {"logprobs": False}, {"presence_penalty": -1.0}, {"repetition_penalty": 0.7}, {}, {"n": 2}]
    common = {"max_tokens": 40, "ignore_eos": True, "top_p": 0.9, "logprobs": True}
    # A few favoured tokens make the answers repeat themselves, as text does.
    common["logit_bias"] = dict.fromkeys(range(10, 13), 4)
    return [
        {"prompt": prompt, "temperature": index % 3 * 0.6, "seed": index, **common, **extra}
        for index, (prompt, extra) in enumerate(zip(prompts, extras, strict=True))
    ]


MIXED = _mixed()


def answers(completions):
    """All but the counts that tell how they were reached. Logprobs show a change of one bit in the logits."""
    return [
        (
            one.text,
            one.token_ids,
            one.finish_reason,
            one.logprobs,
            one.usage.prompt_tokens,
            one.usage.completion_tokens,
        )
        for completion in completions
        for one in completion.choices or [completion]
    ]


def kv_memory(artifact, pages, programs=("model",)):
    """With the window pages and states that go with that many pages."""
    return PoolSizer(*(Artifact(artifact).manifest.programs[name] for name in programs)).bytes(pages)


@contextmanager
def paused(engine):
    """Holds the engine's thread between two steps, so that what is sent meanwhile arrives together."""
    held, resumed = threading.Event(), threading.Event()
    engine.client.input_queue.put(lambda: (held.set(), resumed.wait(60)))
    assert held.wait(60)
    try:
        yield
    finally:
        resumed.set()


def submit(engine, fields, streamed=True):
    """Starts a request through the engine's client. Returns its state, and the list that its outputs go to."""
    state, outputs = engine.prepare(None, fields, streamed), []
    state.on_outputs = outputs.extend
    engine.client.submit([state])
    return state, outputs


def alone(artifact, requests, **options):
    """One at a time and each in one piece, with nothing cached or drafted."""
    with infc.Engine(artifact, speculate="off", max_batch=1, step_budget=1e6, **options) as engine:
        return [engine.generate(tenant=str(number), **fields) for number, fields in enumerate(requests)]


def total(completions, count):
    return sum(getattr(completion.usage, count) for completion in completions)


@contextmanager
def scripted_drafts(answer, wrong_at=None):
    """Drafts of five tokens from the true answer, with a wrong one at some index."""

    def propose(self, batch):
        [sequence] = batch.sequences
        tokens = answer[len(sequence.tokens) - sequence.prompt_length :][:5]
        tokens = [(token + (index == wrong_at)) % VOCABULARY for index, token in enumerate(tokens)]
        return {sequence: Draft(tokens)}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SpeculationPolicy, "propose", propose)
        yield


def together(engine, requests):
    """The completions of requests that all arrive before the first step."""

    def feed():
        with paused(engine):
            yield from requests

    return list(engine.generate_batch(feed()))


def measurement(**fields):
    """A made-up tuning record, by default for a processor."""
    usual = {
        "job": "job",
        "device": {"title": "a processor", "capability": None, "units": 2},
        "time": "2026-01-01T00:00:00Z",
        "templates": templates_digest("c"),
        "toolchain": "",
        "estimate": {},
        "tried": 1,
        "timings": [{"config": {}, "seconds": 1}],
    }
    return TuningRecord.model_validate(usual | fields)


def rewrite_manifest(folder, change=lambda document: None):
    """Changes an artifact's manifest, and makes the hashes of the files that it still has right again."""
    document = json.loads((folder / "manifest.json").read_text())
    del document["infc_checksum"]
    files = list_files(folder)
    document["files"] |= {name: files[name].model_dump() for name in document["files"].keys() & files}
    change(document)
    (folder / "manifest.json").write_text(manifest_text(document))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def nvml_stand_in(folder):
    """Returns the folder, with a library in it that has two cards of 100 and 150 watts."""
    source = """
        #include <time.h>
        int nvmlInitWithFlags(int flags) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *watts) { *watts = 100 + 50 * index; return 0; }
        int nvmlDeviceGetTotalEnergyConsumption(long watts, unsigned long long *millijoules) {
            struct timespec now;
            clock_gettime(CLOCK_MONOTONIC, &now);
            *millijoules = watts * (now.tv_sec * 1000 + now.tv_nsec / 100000000 * 100);
            return 0;
        }"""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    return folder


def infc_command(*arguments, **options):
    command = [sys.executable, "-m", "infc", *map(str, arguments)]
    options = {"stdin": None if "input" in options else subprocess.DEVNULL, "cwd": ROOT, **options}
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def stub_driver_environment(folder):
    library = folder / "libcuda.so.1"
    source = ROOT / "tests/helpers/stub_libcuda.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True
    )
    return os.environ | {"LD_LIBRARY_PATH": str(folder), "INFC_CACHE": str(folder), "PYTHONPATH": str(ROOT)}


def with_stub_driver(folder, cards, *arguments, fault="", **options):
    """`infc ARGUMENTS` through the real bindings, on simulated cards."""
    command = [sys.executable, ROOT / "tests/helpers/stub_libcuda.py", cards, *map(str, arguments)]
    environment = stub_driver_environment(folder) | {"STUB_FAULT": fault}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, **options)


def assert_refused(done, *phrases):
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    for phrase in phrases:
        assert phrase in done.stderr


def exhaustive(*values):
    """A case that repeats a test on another card or seed. CI runs it last, if there is time."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)

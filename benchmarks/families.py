"""A mixture of experts and a hybrid on the CPU, taking turns with llama.cpp as in cpu.py. Needs the bench extra.

The models are random Q4_K_M files of about 1 GB, with a few layers of the widths of Qwen3-30B-A3B and of
Qwen3.5-4B. Making one needs 4.5 GB of disk. Exits 1 if infc is the slower in any row.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import gguf
import numpy as np
import tokenizers

import cpu
from harness import llama_peer
from harness.models import PROSE
from harness.script import keep_option, names_argument, threads_option, work_folder

QUANT, END = "q4_k_m", "<|endoftext|>"
Tensors = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class GgufShape:
    architecture: str
    layers: int
    width: int
    inner: int
    """Of the feed-forward network, or of each expert."""
    heads: int
    kv_heads: int
    head_width: int
    experts: int = 0
    choices: int = 0
    key_heads: int = 0
    value_heads: int = 0
    """These two count the Gated DeltaNet's heads."""
    state: int = 128
    period: int = 4
    taps: int = 4
    vocabulary: int = 32_768


SHAPES = {
    "experts": GgufShape("qwen3moe", 5, 2048, 768, 32, 4, 128, experts=64, choices=8),
    "hybrid": GgufShape("qwen35", 12, 2560, 9216, 16, 4, 256, key_heads=16, value_heads=32),
}


def add_settings(writer: gguf.GGUFWriter, shape: GgufShape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner * (shape.choices or 1))
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_width)
    writer.add_value_length(shape.head_width)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.choices)
        writer.add_expert_feed_forward_length(shape.inner)
    if shape.value_heads:
        writer.add_rope_dimension_count(shape.head_width // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(shape.taps)
        writer.add_ssm_state_size(shape.state)
        writer.add_ssm_group_count(shape.key_heads)
        writer.add_ssm_time_step_rank(shape.value_heads)
        writer.add_ssm_inner_size(shape.value_heads * shape.state)
        writer.add_full_attention_interval(shape.period)


def add_vocabulary(writer: gguf.GGUFWriter, rows: int) -> None:
    """The end of text, the 256 bytes, the words of the prompts, and made-up words."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], rows, min_frequency=1, show_progress=False, special_tokens=[END])
    learnt = json.loads(tokenizer.to_str())["model"]
    words = sorted(learnt["vocab"], key=learnt["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(words + [f"word{token}" for token in range(len(words), rows)])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (rows - 1))
    writer.add_token_merges([" ".join(pair) for pair in learnt["merges"]])
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)


class RandomTensors:
    """The tensors of a random model.

    Products keep their inputs' size, and the layers together add less than the embedding holds.
    A router then sees mostly its own token, and so spreads tokens over its experts.
    """

    def __init__(self, shape: GgufShape) -> None:
        self.shape, self._generator = shape, np.random.default_rng(0)
        self._share = (2 * shape.layers) ** -0.5

    def tensors(self) -> Tensors:
        shape = self.shape
        yield "token_embd.weight", self._matrix(shape.vocabulary, shape.width, gain=shape.width**0.5)
        yield "output_norm.weight", np.ones(shape.width, np.float32)
        head = self._matrix(shape.vocabulary, shape.width)
        # A token is timed by its text, which the end of text and half a character do not have.
        head[:257] = 0
        yield "output.weight", head
        for layer in range(shape.layers):
            is_recurrent = shape.value_heads and (layer + 1) % shape.period
            mixer = self._recurrence() if is_recurrent else self._attention()
            for name, data in (*mixer, *self._feed_forward()):
                yield f"blk.{layer}.{name}", data

    def _matrix(self, *sizes: int, gain: float = 1, dtype: type = np.float16) -> np.ndarray:
        return (self._generator.standard_normal(sizes, np.float32) * (gain * sizes[-1] ** -0.5)).astype(dtype)

    def _attention(self) -> Tensors:
        shape = self.shape
        queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
        yield "attn_norm.weight", np.ones(shape.width, np.float32)
        # A hybrid has a gate beside each query.
        yield "attn_q.weight", self._matrix(queries * (2 if shape.value_heads else 1), shape.width)
        for part in "kv":
            yield f"attn_{part}.weight", self._matrix(keys, shape.width)
        for part in "qk":
            yield f"attn_{part}_norm.weight", np.ones(shape.head_width, np.float32)
        yield "attn_output.weight", self._matrix(shape.width, queries, gain=self._share)

    def _recurrence(self) -> Tensors:
        shape = self.shape
        values = shape.value_heads * shape.state
        channels = 2 * shape.key_heads * shape.state + values
        yield "attn_norm.weight", np.ones(shape.width, np.float32)
        yield "attn_qkv.weight", self._matrix(channels, shape.width)
        yield "attn_gate.weight", self._matrix(values, shape.width)
        yield "ssm_conv1d.weight", self._matrix(channels, shape.taps, dtype=np.float32)
        for part in "alpha", "beta":
            yield f"ssm_{part}.weight", self._matrix(shape.value_heads, shape.width)
        yield "ssm_a", -np.geomspace(1e-3, 1, shape.value_heads, dtype=np.float32)
        yield "ssm_dt.bias", np.zeros(shape.value_heads, np.float32)
        yield "ssm_norm.weight", np.ones(shape.state, np.float32)
        yield "ssm_out.weight", self._matrix(shape.width, values, gain=self._share)

    def _feed_forward(self) -> Tensors:
        shape = self.shape
        stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
        norm = "post_attention" if shape.value_heads else "ffn"
        yield f"{norm}_norm.weight", np.ones(shape.width, np.float32)
        if shape.experts:
            yield "ffn_gate_inp.weight", self._matrix(shape.experts, shape.width, dtype=np.float32)
        for part in "gate", "up":
            yield f"ffn_{part}{suffix}.weight", self._matrix(*stack, shape.inner, shape.width)
        yield f"ffn_down{suffix}.weight", self._matrix(*stack, shape.width, shape.inner, gain=self._share)


def write_random(shape: GgufShape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    add_settings(writer, shape)
    add_vocabulary(writer, shape.vocabulary)
    # The header comes first, and drawing the tensors twice spares holding them all.
    for name, data in RandomTensors(shape).tensors():
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, data in RandomTensors(shape).tensors():
        writer.write_tensor_data(data)
    writer.close()


def random_file(shape: GgufShape, folder: Path, threads: int) -> Path:
    if not (narrow := folder / f"random-{shape.architecture}-{QUANT}.gguf").exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_random(shape, wide := Path(scratch, "wide.gguf"))
            llama_peer.quantize(wide, narrow, QUANT, threads, pure=False)
    return narrow


@click.command(help=__doc__)
@names_argument(SHAPES)
@click.option("--rounds", default=5, show_default=True)
@threads_option
@keep_option
def main(names: tuple[str, ...], rounds: int, threads: int, keep: Path | None) -> None:
    cpu.print_title(rounds, threads)
    ratios = []
    for name in names:
        with work_folder(keep) as folder:
            file = random_file(SHAPES[name], folder, threads)
            ratios.append(cpu.print_rows(name, QUANT, file, cpu.USUAL, rounds, threads))
    raise SystemExit(min(ratios) < 1)


if __name__ == "__main__":
    main()

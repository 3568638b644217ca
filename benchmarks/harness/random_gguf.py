"""Writes GGUF files of random models that have a few layers of a published model's widths.

Products keep their inputs' size, and the layers together add less than the embedding holds. A router then sees
mostly its own token, and so spreads tokens over its experts.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers

from harness.models import PROSE

END, VOCABULARY, TAPS, STATE = "<|endoftext|>", 32_768, 4, 128
Tensors = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class GgufShape:
    architecture: str
    layers: int
    width: int
    keys: Mapping[str, Any]
    """The file's other settings, less the architecture's prefix."""
    layer: Callable[["RandomTensors", int], Tensors]


class RandomTensors:
    """Draws each part of a layer at the sizes that the shape's keys give."""

    def __init__(self, shape: GgufShape) -> None:
        self._shape, self._width, self._keys = shape, shape.width, shape.keys
        self._generator = np.random.default_rng(0)

    def tensors(self) -> Tensors:
        yield "token_embd.weight", self._matrix(VOCABULARY, self._width, gain=self._width**0.5)
        yield from self.norms("output_norm")
        head = self._matrix(VOCABULARY, self._width)
        # A token is timed by its text, which the end of text and half a character do not have.
        head[:257] = 0
        yield "output.weight", head
        for index in range(self._shape.layers):
            for name, data in self._shape.layer(self, index):
                yield f"blk.{index}.{name}", data

    def _matrix(self, *sizes: int, gain: float = 1, dtype: type = np.float16) -> np.ndarray:
        return (self._generator.standard_normal(sizes, np.float32) * (gain * sizes[-1] ** -0.5)).astype(dtype)

    def _output(self, inputs: int, *stack: int) -> np.ndarray:
        return self._matrix(*stack, self._width, inputs, gain=(2 * self._shape.layers) ** -0.5)

    def norms(self, *names: str, width: int = 0) -> Tensors:
        for name in names:
            yield f"{name}.weight", np.ones(width or self._width, np.float32)

    def attention(self, has_norms: bool = True, has_gate: bool = False) -> Tensors:
        width = self._keys["attention.key_length"]
        queries, keys = (
            width * int(np.max(self._keys[f"attention.{name}"])) for name in ("head_count", "head_count_kv")
        )
        yield "attn_q.weight", self._matrix(queries * (1 + has_gate), self._width)
        for part in "kv":
            yield f"attn_{part}.weight", self._matrix(keys, self._width)
        if has_norms:
            yield from self.norms("attn_q_norm", "attn_k_norm", width=width)
        yield "attn_output.weight", self._output(queries)

    def latent_attention(self) -> Tensors:
        names = "head_count", "q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla"
        heads, rank, latent, key, value = (self._keys[f"attention.{name}"] for name in names)
        rotated = self._keys["rope.dimension_count"]
        yield "attn_q_a.weight", self._matrix(rank, self._width)
        yield from self.norms("attn_q_a_norm", width=rank)
        yield "attn_q_b.weight", self._matrix(heads * key, rank)
        yield "attn_kv_a_mqa.weight", self._matrix(latent + rotated, self._width)
        yield from self.norms("attn_kv_a_norm", width=latent)
        yield "attn_k_b.weight", self._matrix(heads, latent, key - rotated, gain=0.5)
        yield "attn_v_b.weight", self._matrix(heads, value, latent)
        yield "attn_output.weight", self._output(heads * value)

    def _recurrent_sizes(self) -> tuple[int, int, int]:
        """The heads, their outputs, and the channels of the convolution."""
        heads, values = self._keys["ssm.time_step_rank"], self._keys["ssm.inner_size"]
        return heads, values, values + 2 * self._keys["ssm.group_count"] * STATE

    def delta_net(self) -> Tensors:
        heads, values, channels = self._recurrent_sizes()
        yield "attn_qkv.weight", self._matrix(channels, self._width)
        yield "attn_gate.weight", self._matrix(values, self._width)
        yield "ssm_conv1d.weight", self._matrix(channels, TAPS, dtype=np.float32)
        for part in "alpha", "beta":
            yield f"ssm_{part}.weight", self._matrix(heads, self._width)
        yield "ssm_a", -np.geomspace(1e-3, 1, heads, dtype=np.float32)
        yield "ssm_dt.bias", np.zeros(heads, np.float32)
        yield from self.norms("ssm_norm", width=STATE)
        yield "ssm_out.weight", self._output(values)

    def mamba2(self) -> Tensors:
        heads, values, channels = self._recurrent_sizes()
        yield "ssm_in.weight", self._matrix(values + channels + heads, self._width)
        yield "ssm_conv1d.weight", self._matrix(channels, TAPS, dtype=np.float32)
        yield "ssm_conv1d.bias", np.zeros(channels, np.float32)
        yield "ssm_a", -np.geomspace(1e-3, 1, heads, dtype=np.float32)[:, None]
        yield "ssm_d", np.ones((heads, 1), np.float32)
        yield "ssm_dt.bias", np.zeros(heads, np.float32)
        yield "ssm_norm.weight", np.ones(values, np.float32).reshape(self._keys["ssm.group_count"], -1)
        yield "ssm_out.weight", self._output(values)

    def mlp(self, key: str = "feed_forward_length", suffix: str = "", *stack: int) -> Tensors:
        for part in "gate", "up":
            yield f"ffn_{part}{suffix}.weight", self._matrix(*stack, self._keys[key], self._width)
        yield f"ffn_down{suffix}.weight", self._output(self._keys[key], *stack)

    def experts(self) -> Tensors:
        count = self._keys["expert_count"]
        yield "ffn_gate_inp.weight", self._matrix(count, self._width, dtype=np.float32)
        yield from self.mlp("expert_feed_forward_length", "_exps", count)
        if "expert_shared_count" in self._keys:
            yield "exp_probs_b.bias", np.zeros(count, np.float32)
            yield from self.mlp("expert_feed_forward_length", "_shexp")


def _add_vocabulary(writer: gguf.GGUFWriter, rows: int) -> None:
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


def write_random(shape: GgufShape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    usual = {
        "block_count": shape.layers,
        "context_length": 8192,
        "embedding_length": shape.width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }
    for key, value in (usual | dict(shape.keys)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    _add_vocabulary(writer, VOCABULARY)
    # The header comes first, and drawing the tensors twice spares holding them all.
    for name, data in RandomTensors(shape).tensors():
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, data in RandomTensors(shape).tensors():
        writer.write_tensor_data(data)
    writer.close()

"""Experts, recurrences and latent attention on the CPU, in turns with llama.cpp as in cpu.py. Needs the bench extra.

The models are random Q4_K_M files of about 1 GB, with a few layers of the widths of Qwen3-30B-A3B, Qwen3.5-4B,
GLM-4.7-Flash and Granite-4.0-H-Micro. Making one needs 4.5 GB of disk. Exits 1 if infc is the slower in any row.
"""

import tempfile
from pathlib import Path
from typing import Any

import click

import cpu
from harness import llama_peer
from harness.random_gguf import STATE, TAPS, GgufShape, RandomTensors, Tensors, write_random
from harness.script import keep_option, names_argument, threads_option, work_folder

QUANT = "q4_k_m"


def _heads(count: int, kv: int | list[int], width: int) -> dict[str, Any]:
    sizes = {"head_count": count, "head_count_kv": kv, "key_length": width, "value_length": width}
    return {f"attention.{name}": size for name, size in sizes.items()}


def _experts(count: int, used: int, inner: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


def _recurrence(heads: int, groups: int, inner: int) -> dict[str, Any]:
    sizes = {"time_step_rank": heads, "group_count": groups, "inner_size": inner}
    return {
        f"ssm.{name}": size for name, size in (sizes | {"conv_kernel": TAPS, "state_size": STATE}).items()
    }


def _qwen3_moe(draw: RandomTensors, index: int) -> Tensors:
    yield from draw.norms("attn_norm", "ffn_norm")
    yield from draw.attention()
    yield from draw.experts()


def _qwen35(draw: RandomTensors, index: int) -> Tensors:
    yield from draw.norms("attn_norm", "post_attention_norm")
    yield from draw.attention(has_gate=True) if index % 4 == 3 else draw.delta_net()
    yield from draw.mlp()


def _glm(draw: RandomTensors, index: int) -> Tensors:
    yield from draw.norms("attn_norm", "ffn_norm")
    yield from draw.latent_attention()
    yield from draw.experts() if index else draw.mlp()


def _granite(draw: RandomTensors, index: int) -> Tensors:
    yield from draw.norms("attn_norm", "ffn_norm")
    yield from draw.attention(has_norms=False) if index % 10 == 5 else draw.mamba2()
    yield from draw.mlp()


_QWEN3_MOE = _heads(32, 4, 128) | _experts(64, 8, 768) | {"feed_forward_length": 6144}
_QWEN35 = {
    **_heads(16, 4, 256),
    **_recurrence(32, 16, 4096),
    "feed_forward_length": 9216,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "full_attention_interval": 4,
}
_GLM = {
    **_heads(20, 1, 576),
    **_experts(16, 4, 1536),
    "attention.value_length": 512,
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "rope.dimension_count": 64,
    "feed_forward_length": 10240,
    "leading_dense_block_count": 1,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.8,
}
_GRANITE = {
    **_heads(32, [8 * (index % 10 == 5) for index in range(20)], 64),
    **_recurrence(64, 1, 4096),
    "feed_forward_length": 8192,
    "rope.scaling.finetuned": False,
}
SHAPES = {
    "experts": GgufShape("qwen3moe", 5, 2048, _QWEN3_MOE, _qwen3_moe),
    "hybrid": GgufShape("qwen35", 12, 2560, _QWEN35, _qwen35),
    "latent": GgufShape("deepseek2", 9, 2048, _GLM, _glm),
    "mamba2": GgufShape("granitehybrid", 20, 2048, _GRANITE, _granite),
}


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

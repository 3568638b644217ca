"""Writes GGUF files with the gguf package, in the way of llama.cpp's converter."""

import re

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

import support

Type = gguf.GGMLQuantizationType
ALPHABET = sorted(ByteLevel.alphabet())
BYTE_TOKENS = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*ALPHABET, "<s>", "</s>", "<end>", "<tool>", "ab"]
    + [f"[PAD{token}]" for token in range(261, support.VOCABULARY)],
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 3, 4, 1] + [5] * (support.VOCABULARY - 261),
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": support.BEGIN,
    "tokenizer.ggml.eos_token_id": support.END_OF_TEXT,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": support.CHAT_TEMPLATE,
}
"""The ids of `support.save_tokenizer`, with a user-defined token, a merge and padding."""
# By a part of transformers' name. This is apart from the table that infc uses.
_NAMES = {
    r"(model\.embed_tokens|transformer\.wte)": "token_embd",
    r"transformer\.wpe": "position_embd",
    r"(model\.norm|transformer\.ln_f)": "output_norm",
    "lm_head": "output",
    r"(model\.layers|transformer\.h)": "blk",
    "(input_layernorm|ln_1)": "attn_norm",
    "(post_attention_layernorm|ln_2)": "ffn_norm",
    r"(self_attn\.o_proj|attn\.c_proj)": "attn_output",
    r"attn\.c_attn": "attn_qkv",
    r"self_attn\.([qkv]+)_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"mlp\.(gate_up_proj|c_fc)": "ffn_up",
    r"mlp\.c_proj": "ffn_down",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
}


def write(path, metadata, tensors=(), **options):
    """A tensor is an array, or bytes with their type. Metadata of None is left out, and an array's is 64 bits."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None and key != "general.architecture":
            is_count = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in dict(tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def metadata_of(architecture, **keys):
    """For `support.COMMON` and `support.GROUPED`. In the keywords, two underscores stand for a dot."""
    own = {
        "block_count": 2,
        "context_length": support.CONTEXT,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-6,
    } | {key.replace("__", "."): value for key, value in keys.items()}
    named = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture} | named | BYTE_TOKENS


def tensors_of(model, architecture):
    tensors = {}
    for name, parameter in model.named_parameters():
        data = parameter.detach().numpy()
        for theirs, ours in _NAMES.items():
            name = re.sub(theirs, ours, name)
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            data = (
                data.reshape(-1, 2, model.config.head_dim // 2, *data.shape[1:])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        tensors[name] = data.T if architecture == "gpt2" and name.startswith("blk") else data
    return tensors


def plain_llama(width=64, inner=96, layers=2):
    """The metadata and tensors of a random Llama, with no need for torch."""
    generator = np.random.default_rng(0)
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_down": (width, inner)}
    rows = {"attn_q": width, "attn_k": width // 2, "attn_v": width // 2, "attn_output": width}
    layer |= {name: (count, width) for name, count in (rows | {"ffn_gate": inner, "ffn_up": inner}).items()}
    shapes = {"token_embd": (support.VOCABULARY, width), "output_norm": (width,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": generator.standard_normal(shape, np.float32) / np.float32(width**0.5)
        + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    return metadata_of(
        "llama", embedding_length=width, feed_forward_length=inner, block_count=layers
    ), tensors


def random_blocks(kind, shape):
    """For the types that the gguf package cannot quantise to, which have an fp16 scale first."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(kind.value).integers(0, 256, (shape[0], shape[1] // block, size), np.uint8)
    scales = [1e-4, 8e-4] if kind == Type.Q4_K else [3e-4]
    data[..., : 2 * len(scales)] = np.array(scales, "f2").view("u1")
    return data.reshape(shape[0], -1), kind

"""llama.cpp as a peer: the same checkpoint as a GGUF file, quantised and run by `llama-cpp-python`."""

import ctypes
import json
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.hub.folder import ModelFolder

FILE_TYPES = {
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q6_k": gguf.LlamaFileType.MOSTLY_Q6_K,
    "q5_k": gguf.LlamaFileType.MOSTLY_Q5_K_S,
    "q4_k": gguf.LlamaFileType.MOSTLY_Q4_K_S,
}
MIXES = {"q5_k_m": gguf.LlamaFileType.MOSTLY_Q5_K_M, "q4_k_m": gguf.LlamaFileType.MOSTLY_Q4_K_M}


@cache
def _library() -> Any:
    import llama_cpp

    # The module keeps the callback alive.
    llama_cpp.log_nothing = llama_cpp.llama_log_callback(lambda level, text, context: None)
    llama_cpp.llama_log_set(llama_cpp.log_nothing, None)
    return llama_cpp


def gguf_name(name: str, layers: int) -> str:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)[name.removesuffix(".weight")] + ".weight"


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, rows: int) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    kinds = gguf.TokenType
    tokens = {token: (text, kinds.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    texts, types = zip(*(tokens.get(row, (f"[PAD{row}]", kinds.UNUSED)) for row in range(rows)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(texts)
    writer.add_token_types(types)
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)


def write_gguf(checkpoint: Path, path: Path, f16: bool = False) -> None:
    """Writes a SmolLM2 checkpoint as 16-bit GGUF. bf16 is kept unless `f16` is set."""
    config = json.loads((checkpoint / "config.json").read_text())
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    _add_vocabulary(writer, checkpoint, config["vocab_size"])
    for name, tensor in list_tensors(ModelFolder(checkpoint)).items():
        data, stored = tensor.map(), gguf_name(name, layers)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring pairs, where transformers rotates halves.
            width = config["hidden_size"] // heads
            data = data.reshape(-1, 2, width // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        if data.ndim == 2 and tensor.dtype == "BF16" and not f16:
            writer.add_tensor(stored, data.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored, data.astype(np.float16 if data.ndim == 2 else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, target: Path, quant: str, threads: int, pure: bool = True) -> float:
    """What `llama-quantize` does. With `pure`, every matrix has the named type. Returns the seconds."""
    llama_cpp = _library()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread, options.pure = (FILE_TYPES | MIXES)[quant], threads, pure
    began, partial = time.perf_counter(), target.with_suffix(".part")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantise {source}")
    partial.replace(target)
    return time.perf_counter() - began


class LlamaCppDecoder:
    """Greedy decoding through the C API, with llama.cpp's own defaults. Streams share each step, as in its server."""

    def __init__(self, path: Path, threads: int, streams: int, context: int) -> None:
        llama_cpp = _library()
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = streams * context, streams, streams * context
        options.n_threads = options.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._batch = llama_cpp.llama_batch_init(streams * context, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def _next(self, chunks: list[list[int]], first_position: int) -> list[int]:
        llama_cpp = _library()
        batch, row, lasts = self._batch, 0, []
        for stream, chunk in enumerate(chunks):
            for index, token in enumerate(chunk):
                batch.token[row], batch.pos[row] = token, first_position + index
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                batch.logits[row] = index == len(chunk) - 1
                row += 1
            lasts.append(row - 1)
        batch.n_tokens = row
        if llama_cpp.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp could not decode")
        logits = (llama_cpp.llama_get_logits_ith(self._context, last) for last in lasts)
        return [int(np.ctypeslib.as_array(each, (self._vocabulary,)).argmax()) for each in logits]

    def steps(self, prompts: list[list[int]], count: int) -> Iterator[list[int]]:
        """Each step's token for every stream. The prompts have one length."""
        llama_cpp = _library()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        chunks, position = prompts, 0
        for _ in range(count):
            yield (tokens := self._next(chunks, position))
            chunks, position = [[token] for token in tokens], position + len(chunks[0])

    def close(self) -> None:
        llama_cpp = _library()
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

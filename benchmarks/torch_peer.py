"""PyTorch as a peer: the card's bandwidth, cuBLAS, flash attention and a transformers model, all in fp16."""

import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch.nn.functional import linear, scaled_dot_product_attention


def best_seconds(work: Callable[[], object], finish: Callable[[], object], budget: float) -> float:
    """The quickest of three timings, each of as many runs as fill the budget. A budget of 0 runs once."""

    def timed(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            work()
        finish()
        return (time.perf_counter() - began) / runs

    first = timed(1)
    if not budget:
        return first
    runs = max(1, min(500, int(budget / timed(1))))
    return min(timed(runs) for _ in range(3))


class TorchPeer:
    def __init__(self, device: str, budget: float, cold_bytes: int) -> None:
        """`cold_bytes` is how much must be read between two reads of the same data for it to leave the cache."""
        self.device, self.budget, self.cold_bytes = torch.device(device), budget, cold_bytes
        self.on_card = self.device.type == "cuda"
        if self.on_card:
            torch.cuda.set_device(self.device)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.float16)

    def _seconds(self, work: Callable[[], object], as_graph: bool = True) -> float:
        if not self.on_card:
            return best_seconds(work, lambda: None, self.budget)
        if as_graph:
            # infc replays graphs, so the peer is spared its launch costs too.
            work()
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                work()
            work = graph.replay
        return best_seconds(work, torch.cuda.synchronize, self.budget)

    def release(self) -> None:
        if self.on_card:
            torch.cuda.empty_cache()

    def bandwidth(self) -> float:
        """Bytes a second: the better of a copy and a sum."""
        source = torch.ones(self.cold_bytes, device=self.device)
        target = torch.empty_like(source)
        return max(
            2 * source.nbytes / self._seconds(lambda: target.copy_(source)),
            source.nbytes / self._seconds(source.sum),
        )

    def matmul(self, tokens: int, rows: int, columns: int) -> float:
        copies = [self._random(rows, columns) for _ in range(-(-self.cold_bytes // (2 * rows * columns)))]
        inputs = self._random(tokens, columns)
        return self._seconds(lambda: [linear(inputs, weights).shape for weights in copies]) / len(copies)

    def attention(
        self, streams: int, tokens: int, context: int, heads: int, kv_heads: int, width: int
    ) -> float:
        query = self._random(streams, heads, tokens, width)
        keys, values = (self._random(streams, kv_heads, context, width) for _ in range(2))
        return self._seconds(
            lambda: scaled_dot_product_attention(query, keys, values, is_causal=tokens > 1, enable_gqa=True)
        )

    @torch.inference_mode()
    def model(self, settings: Mapping[str, Any], prompt: int, context: int) -> tuple[float, float]:
        """Seconds for a prompt, and for one token at a context, in transformers' eager mode."""
        config = transformers.LlamaConfig.from_dict(dict(settings))
        with self.device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        tokens = torch.randint(config.vocab_size, (1, prompt), device=self.device)
        prefill = self._seconds(lambda: model(tokens, use_cache=False, logits_to_keep=1), as_graph=False)
        cache = model(tokens[:, : context - 1], use_cache=True, logits_to_keep=1)[1]

        # transformers is renaming this argument.
        keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

        def decode() -> None:
            model(tokens[:, :1], use_cache=True, **{keyword: cache}).logits.argmax().item()
            cache.crop(-1)

        return prefill, self._seconds(decode, as_graph=False)

"""PyTorch as a peer: the card's bandwidth, cuBLAS, flash attention and a transformers model, all in fp16."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from infc.selftest.tasks import CaseSkipped, SpeedFigure, StepShape, TaskContext, best_seconds, matmul_work


class TorchPeer:
    """Times PyTorch on the card, or on the CPU where the card is simulated."""

    def __init__(self, ctx: TaskContext) -> None:
        self.on_card, self.budget, self.cold_bytes = ctx.is_real, ctx.sizes.budget, ctx.sizes.cold_bytes
        self.device = torch.device(f"cuda:{ctx.ordinal}" if self.on_card else "cpu")
        if self.on_card:
            if not torch.cuda.is_available():
                raise CaseSkipped("This build of PyTorch cannot use the card.")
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

    def bandwidths(self) -> Iterator[SpeedFigure]:
        source = torch.ones(self.cold_bytes, device=self.device)
        target = torch.empty_like(source)
        seconds = self._seconds(lambda: target.copy_(source))
        yield SpeedFigure("bandwidth", "PyTorch's copy", seconds, 2 * source.nbytes)
        yield SpeedFigure("bandwidth", "PyTorch's sum", self._seconds(source.sum), source.nbytes)

    def matmul(self, tokens: int, rows: int, columns: int) -> float:
        copies = [self._random(rows, columns) for _ in range(-(-self.cold_bytes // (2 * rows * columns)))]
        inputs = self._random(tokens, columns)
        return self._seconds(lambda: [linear(inputs, weights).shape for weights in copies]) / len(copies)

    def attention(self, step: StepShape, heads: int, kv_heads: int, width: int) -> float:
        streams, tokens, context = step
        query = self._random(streams, heads, tokens, width)
        keys, values = (self._random(streams, kv_heads, context, width) for _ in range(2))
        return self._seconds(
            lambda: scaled_dot_product_attention(query, keys, values, is_causal=tokens > 1, enable_gqa=True)
        )

    @torch.inference_mode()
    def model(self, settings: Mapping[str, Any], prompt: int, context: int) -> tuple[float, float]:
        """Seconds for a prompt, and for one token at a context, in transformers' eager mode."""
        import transformers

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


def kernels(ctx: TaskContext, config: Mapping[str, Any]) -> Iterator[SpeedFigure]:
    peer, hidden, inner = TorchPeer(ctx), config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    yield from peer.bandwidths()
    width = hidden // heads
    layer = (hidden + 2 * kv_heads * width, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
    for step in ctx.sizes.steps:
        for shape in *layer, *[(config["vocab_size"], hidden)] * (step.tokens == 1):
            yield SpeedFigure("peer", matmul_work(step.rows, shape), peer.matmul(step.rows, *shape))
    for step in ctx.sizes.long_decode, ctx.sizes.prefill:
        yield SpeedFigure("peer", step.attention_work, peer.attention(step, heads, kv_heads, width))


def model(ctx: TaskContext, config: Mapping[str, Any]) -> Iterator[SpeedFigure]:
    prefill, decode = TorchPeer(ctx).model(config, ctx.sizes.prefill.tokens, ctx.sizes.decode.context)
    yield SpeedFigure("peer", ctx.sizes.prefill.model_work, prefill)
    yield SpeedFigure("peer", ctx.sizes.decode.model_work, decode)

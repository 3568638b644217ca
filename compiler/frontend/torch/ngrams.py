"""Records Qwen4's embeddings of n-grams, which hash each token's latest ids to rows of a large table."""

from typing import Any

import numpy as np
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from infc.compiler.frontend.builder import IRBuilder, Operand, TokenIds, TracedTensor
from infc.compiler.frontend.torch.aten import views
from infc.compiler.frontend.torch.aten.products import MAX_TAPS
from infc.compiler.frontend.torch.recorder import untraced
from infc.ir.graph import Value
from infc.ir.ops.tables import MAX_TOKEN_ID

HASH_CONSTANTS = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"


def hashes_ngrams(module: Any) -> bool:
    return all(hasattr(module, name) for name in (*HASH_CONSTANTS, "ngram_embedding", "heads_per_ngram"))


def record_ngrams(module: Any, input_ids: Any, *unused: object, **options: object) -> Any:
    """Stands in for such a module's `forward`. Its first heads take two tokens, the next three, and so on."""
    recorder, table, vocabulary = (
        _get_current_dispatch_mode(),
        module.ngram_embedding.weight,
        module.unigram_vocab_size,
    )
    with _disable_current_modes():
        multipliers, sizes, offsets = (tuple(getattr(module, name).tolist()) for name in HASH_CONSTANTS)
    build, shape = recorder.build, (*input_ids.shape, len(sizes) * table.shape[1])
    # transformers' hash is signed, so it is the same only while no product overflows.
    fits = vocabulary <= MAX_TOKEN_ID and max(multipliers) * vocabulary < 1 << 63 and len(table) < 1 << 31
    if not (
        isinstance(recorder.symbolic(input_ids), TokenIds) and fits and 2 <= len(multipliers) <= MAX_TAPS
    ):
        return recorder.new_tensor(
            untraced("an n-gram hash", "has ids, lengths or rows that are too large"), *shape
        )
    ids = _latest_ids(build, len(multipliers), vocabulary, module.eos_token_id)
    lengths = tuple(2 + head // module.heads_per_ngram for head in range(len(sizes)))
    rows = build.emit(
        "hash_ngrams", ids, multipliers=multipliers, lengths=lengths, sizes=sizes, offsets=offsets
    )
    whole = build.producers[build.weight(recorder.symbolic(table))]
    weight = build.emit("weight", **whole.attributes, share=len(sizes) / len(table), is_mapped=True)
    return recorder.new_tensor(TracedTensor(build.emit("lookup", rows, weight), shape), *shape)


def _latest_ids(build: IRBuilder, count: int, vocabulary: int, end_of_text: int) -> Value:
    """A token's id and those before it. Any before the start, or before an earlier end of text, reads as that end.

    They are counted from the end of text, so that the zeros with which a convolution starts stand for it.
    """
    table = build.table(np.arange(vocabulary, dtype=np.float32)[:, None] - end_of_text)
    copies = build.emit("broadcast", build.emit("gather", table, by="tokens"), axis=0, count=count)
    shifted = build.recurrent("convolve", copies, build.table(np.eye(count, dtype=np.float32)[::-1]))
    shape = build.tokens, 1
    ids: list[Operand] = []
    for back in range(count):
        own = views.slice_(build, shape, TracedTensor(shifted, (build.tokens, count)), 1, back, back + 1)
        ids.append(own if back < 2 else build.apply("where", build.apply("equal", ids[-1], 0.0), 0.0, own))
    return build.rows(build.add(views.cat(build, (build.tokens, count), ids, 1), end_of_text))

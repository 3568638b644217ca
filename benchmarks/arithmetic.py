"""What a card's int8, fp8 and fp4 prompt arithmetic costs in quality, and the CPU's. It is emulated in NumPy.

Every token of the text goes through the narrow arithmetic. In a real request only the prompt's do.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import click
import numpy as np

from harness.models import LARGE, QualityReference, compile_uncached
from harness.script import names_argument, print_heading, print_row, work_folder
from infc.artifact.layout import MODEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.step import Chunk, SamplingMetadata, Step
from infc.formats.arithmetic import SCALE_BLOCK, Arithmetic
from infc.formats.kv_cache import PAGE_TOKENS, pages_for
from infc.formats.packing import PackedMatrix, dequantize, unpack
from infc.formats.weights import QuantizedFormat
from infc.ir.evaluator import Evaluator
from infc.ir.parser import parse_module
from infc.ir.rounding import round_to_int8_blocks, tensor_core_rounding
from infc.weights.loader import load_weight

Emulation = Arithmetic | Literal["cpu"]
ROWS: dict[str, tuple[Emulation, ...]] = {
    "q4_k_m": ("int8",),
    "q5_k_m": ("int8",),
    "q6_k": ("int8",),
    "q8_0": ("int8", "cpu"),
    "fp8": ("fp8",),
    "nvfp4": ("fp4",),
}


class Int8Matrix(PackedMatrix):
    """As decoders/int8_scale.py.j2 rounds it: the largest weight that a block's scales allow becomes 127."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Whole tiles of neighbouring rows, which is how `multiply` asks."""
        format = self.format
        assert isinstance(format, QuantizedFormat)
        fields = unpack(format, self.words[rows[0] // 8 : rows[-1] // 8 + 1])
        widest = fields
        if format.has_integer_groups and not format.has_offset:
            widest = replace(fields, group_scales=np.zeros_like(fields.group_scales))
        ends = (
            dequantize(format, replace(widest, codes=np.full_like(fields.codes, code)))
            for code in (0, 2**format.bits - 1)
        )
        blocks = len(fields.codes), -1, SCALE_BLOCK
        steps = (
            np.maximum(*(np.abs(end).reshape(blocks).max(-1, keepdims=True) for end in ends)) / 127 + 1e-32
        )
        rounded = np.rint(dequantize(format, fields).reshape(blocks) / steps) * steps
        return rounded.reshape(len(rows), -1)[:, : self.columns]


def emulated(artifact: Artifact, tokens: np.ndarray, arithmetic: Emulation) -> Iterator[np.ndarray]:
    """The logits of the scored tokens. The embedding and the head keep their own arithmetic, as on a card."""
    (count, context), greedy = tokens.shape, SamplingMetadata()
    pages = np.arange(count * pages_for(context), dtype=np.int32).reshape(count, -1)
    earlier = [greedy] * (context - context // 2 - 2)
    step = Step(
        tuple(Chunk(row[:-1], 0, own, greedy, earlier) for row, own in zip(tokens, pages, strict=True))
    )
    evaluator = Evaluator(lambda op: weight(op["name"]), pages.size * PAGE_TOKENS)

    def weight(name: str) -> PackedMatrix | np.ndarray:
        found = load_weight(artifact, name)
        is_rounded = evaluator.rounding and arithmetic == "int8" and isinstance(found, PackedMatrix)
        return Int8Matrix(**vars(found)) if is_rounded else found

    embedding, *layers, head = parse_module(artifact.file(MODEL_IR).read_text("utf-8")).functions
    values = evaluator.call(embedding, [], step)
    evaluator.rounding = round_to_int8_blocks if arithmetic == "cpu" else tensor_core_rounding(arithmetic)
    for layer in layers:
        values = evaluator.call(layer, values, step)
    evaluator.rounding = None
    yield from evaluator.call(head, values, step)[1]


@click.command(help=__doc__)
@names_argument(ROWS)
@click.option("--chunks", default=2, show_default=True, help="Of 512 tokens.")
def main(names: tuple[str, ...], chunks: int) -> None:
    # This model's widths are whole blocks, so every matmul of a layer can be narrow.
    with work_folder() as folder:
        reference = QualityReference(LARGE, folder, chunks)
        print_heading(f"Weights | Arithmetic | {reference.COLUMNS}")
        for quant in names:
            artifact = compile_uncached(LARGE, folder, quant=quant, max_context=1024)
            for arithmetic in ("f16", *ROWS[quant]):
                print_row(
                    quant, arithmetic, reference.cells(emulated(artifact, reference.tokens, arithmetic))
                )


if __name__ == "__main__":
    main()

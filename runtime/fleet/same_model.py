"""Checks that a prefill worker's artifact holds the same model as the replicas', whose pages it will compute."""

import numpy as np

from infc.artifact.layout import MODEL_IR
from infc.artifact.reader import Artifact
from infc.artifact.schema.program import argument_names
from infc.errors import InfcError
from infc.ir.graph import walk
from infc.ir.parser import parse_module
from infc.runtime.executor.stage import weight_data
from infc.tokenizer.codec import TextCodec
from infc.weights.loader import load_weight

_BY_POSITION = "positions."
"""The names of the tables with a row for each position of the context, such as the rotary angles."""


def check_match(artifact: Artifact, prefill: Artifact) -> None:
    """Devices, splits, contexts and weight formats may differ. What a page means may not.

    A fine-tune can differ from its base by less than quantisation does, so no tolerance tells two models apart.
    Either both were compiled from the same files, or they have the very same weights.
    """
    ours, theirs = artifact.manifest, prefill.manifest
    if prefill.checksum == artifact.checksum:
        return
    same_source = ours.source is not None and ours.source == theirs.source
    differences = {
        "is another model": lambda: (
            ours.model.vocabulary != theirs.model.vocabulary
            or len(ours.program.layers) != len(theirs.program.layers)
            or TextCodec(artifact).fingerprint != TextCodec(prefill).fingerprint
        ),
        "has other adapters": lambda: ours.model.adapters != theirs.model.adapters,
        "has other caches": lambda: ours.program.caches != theirs.program.caches,
        "has other rotary or position tables": lambda: not _same_weights(artifact, prefill, by_position=True),
        "has other weights": lambda: not (same_source or _same_weights(artifact, prefill, by_position=False)),
        "has other settings": lambda: not same_source and _arithmetic(artifact) != _arithmetic(prefill),
    }
    for problem, differs in differences.items():
        if differs():
            raise InfcError(
                f"--prefill {prefill.path} {problem} than {artifact.path}. Compile both from the same checkpoint or "
                "GGUF file, with the same --kv, --rope-scaling and --lora, and with --draft builtin for both or for "
                "neither. Their --quant may then differ."
            )


def _same_weights(one: Artifact, other: Artifact, by_position: bool) -> bool:
    """Compare either the tables by position, as far as both contexts go, or all other weights."""
    ours, theirs = (argument_names(each.manifest.program.blocks, "weight") for each in (one, other))
    names = {name for name in (*ours, *theirs) if name.startswith(_BY_POSITION) == by_position}
    return names <= set(ours) & set(theirs) and all(_same_weight(one, other, name) for name in sorted(names))


def _same_weight(one: Artifact, other: Artifact, name: str) -> bool:
    ours, theirs = (each.manifest.program.weights[name] for each in (one, other))
    if ours.format != theirs.format:
        return False
    if ours.file and (stored := one.digest_of(ours.file)) and stored == other.digest_of(ours.file):
        return True
    first, second = (weight_data(load_weight(each, name)) for each in (one, other))
    if name.startswith(_BY_POSITION):
        rows = min(len(first), len(second))
        # Processors round a sine's last bit differently.
        return first.shape[1:] == second.shape[1:] and np.allclose(first[:rows], second[:rows], 0, 1e-5)
    return np.array_equal(first, second)


def _arithmetic(artifact: Artifact) -> set[tuple[str, str, float]]:
    """The numbers in the model's code, such as its norms' epsilon and its attention's scale."""
    functions = parse_module(artifact.read(MODEL_IR).decode()).functions
    return {
        (op.kind, name, value)
        for function in functions
        for op in walk(function.ops)
        for name, value in op.attributes.items()
        if isinstance(value, float)
    }

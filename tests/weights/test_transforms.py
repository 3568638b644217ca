"""Weight transforms, and format 4's recipes, against the same steps in NumPy on whole tensors."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from infc.artifact.format4 import upgrade_link
from infc.artifact.schema.sources import (
    Concatenate,
    Encoding,
    MapValues,
    Permute,
    Slice,
    Stack,
    TensorRef,
    Transpose,
    WeightSource,
)
from infc.formats.packing import pack
from infc.formats.weights import FORMATS, ROW_MULTIPLE
from infc.weights.checkpoint_reader import CheckpointReader, Region, permute, read_region

Q8_0 = gguf.GGMLQuantizationType.Q8_0
RANDOM = np.random.default_rng(0)
SHAPES = {"a": (24, 32), "b": (24, 32), "experts": (3, 32, 20), "biases": (3, 20), "vector": (24,)}
TENSORS = {name: RANDOM.uniform(-2, -1, shape).astype(np.float32) for name, shape in SHAPES.items()}
A, B, EXPERTS, BIASES, VECTOR = TENSORS.values()
ORDER, COLUMNS = RANDOM.permutation(48), RANDOM.permutation(32)
ROTARY = Permute(ranges=((0, 8, 2), (1, 8, 2)))


def source(name, *transforms):
    return WeightSource(tensor=TensorRef(file="f", name=name), transforms=transforms)


def stacked(matrices):
    return np.concatenate(
        [np.pad(each, ((0, -len(each) % ROW_MULTIPLE), (0, 0)), "edge") for each in matrices]
    )


def halves_apart(matrix):
    return matrix.reshape(-1, 4, 2, 32).swapaxes(1, 2).reshape(-1, 32)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    save_file(
        TENSORS | {f"{name}.q": gguf.quants.quantize(TENSORS[name], Q8_0) for name in "ab"}, folder / "f"
    )
    return CheckpointReader(folder.joinpath)


def read_in_pieces(reader, source, shape):
    if len(shape) == 1:
        return reader.values(source, shape)
    return np.concatenate([reader.values(source, shape, first, first + 7) for first in range(0, shape[0], 7)])


CHAINS = {
    "slice, then transpose": (source("a", Slice(start=3, step=2), Transpose()), A[3::2].T),
    "transpose, then slice": (source("a", Transpose(), Slice(start=3, step=2)), A.T[3::2]),
    "an order that repeats": (source("a", ROTARY), halves_apart(A)),
    "columns": (source("a", permute(COLUMNS, axis=1), Slice(start=5, axis=1)), A[:, COLUMNS][:, 5:]),
    "concatenate, then permute": (
        source("a", Concatenate(rows=24, other=source("b", MapValues(scale=2))), permute(ORDER)),
        np.concatenate([A, 2 * B])[ORDER],
    ),
    "experts in one tensor": (
        source("experts", Transpose(), Slice(start=1, step=2), Stack(rows=10)),
        stacked(each.T[1::2] for each in EXPERTS),
    ),
    "separate experts": (
        source("a", Stack(rows=24, others=(source("b", ROTARY),))),
        stacked([A, halves_apart(B)]),
    ),
    "a vector": (source("vector", Slice(start=4), MapValues(scale=-1, log=True)), np.log(-VECTOR[4:])),
}


@pytest.mark.parametrize("name", CHAINS)
def test_transforms_apply_in_their_order_whichever_rows_are_read(reader, name):
    chain, expected = CHAINS[name]
    stored = WeightSource.model_validate_json(chain.model_dump_json())
    np.testing.assert_array_equal(read_in_pieces(reader, stored, expected.shape), expected)


def test_quantised_rows_follow_transforms_without_being_decoded(reader):
    encoding = Encoding(name="gguf.Q8_0", format="q8_0", columns=32)
    a, b = (source(f"{name}.q").model_copy(update={"encoding": encoding}) for name in "ab")
    chain = a.then(Concatenate(rows=24, other=b)).then(permute(ORDER)).then(Transpose()).then(Transpose())
    whole = gguf.quants.dequantize(gguf.quants.quantize(np.concatenate([A, B]), Q8_0), Q8_0)
    kept = pack(FORMATS["q8_0"], reader.fields(chain, (48, 32), 8, 40))
    np.testing.assert_array_equal(kept.dense(), whole[ORDER][8:40])


def test_only_the_rows_that_are_needed_are_read():
    second = source("b", Slice(start=1000))
    chain = source("a", ROTARY, Concatenate(rows=1 << 40, other=second), Slice(start=(1 << 40) - 2))
    asked = {}

    def decode(stored, region):
        asked[stored.tensor.name] = region.rows.tolist()
        return np.zeros((len(region.rows), 1))

    read_region(chain, Region(np.arange(4), np.arange(1)), decode)
    assert asked == {"a": [(1 << 40) - 3, (1 << 40) - 1], "b": [1000, 1001]}


def recipe(name, **flags):
    """A recipe with every field that format 4 wrote."""
    unset = dict.fromkeys(["extent", "encoding", "format", "continued", "stored_as"])
    zeros = dict.fromkeys(["first_row", "rotary_heads", "expert_rows"], 0)
    empty = {"parts": {}, "settings": {}, "members": [], "row_runs": [], "column_runs": []}
    return {"file": "f", "tensor": name, "transposed": False, "row_step": 1} | unset | zeros | empty | flags


RECIPES = {
    "transposed": (recipe("a", transposed=True, first_row=8), A.T[8:]),
    "rotary": (recipe("a", rotary_heads=3, first_row=8), halves_apart(A)[8:]),
    "continued": (
        recipe("a", continued=recipe("b"), row_runs=[[30, 40], [2, 9]]),
        np.vstack([B[6:16], A[2:9]]),
    ),
    "columns": (recipe("a", column_runs=[[16, 32], [0, 16]]), np.roll(A, 16, axis=1)),
    "experts": (
        recipe("experts", transposed=True, first_row=1, row_step=2, expert_rows=10),
        stacked(each.T[1::2] for each in EXPERTS),
    ),
    "members": (recipe("a", expert_rows=24, members=[recipe("a"), recipe("b")]), stacked([A, B])),
    "biases": (recipe("biases", first_row=1, row_step=2, expert_rows=10), BIASES[:, 1::2]),
    "plus_one": (recipe("vector", stored_as="plus_one"), VECTOR - 1),
    "minus_exp": (
        recipe("vector", stored_as="minus_exp", row_runs=[[12, 24], [0, 12]]),
        np.roll(np.log(-VECTOR), 12),
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_of_format_4_becomes_the_same_weight(reader, name):
    old, expected = RECIPES[name]
    tensor = reader.tensor(TensorRef(file="f", name=old["tensor"]))
    link = {
        "recipes": {name: old | {"extent": {"offset": tensor.offset, "dtype": "F32", "shape": tensor.shape}}}
    }
    upgrade_link(link, {name: {"format": "table" if name == "biases" else "f32", "shape": expected.shape}})
    np.testing.assert_array_equal(read_in_pieces(reader, link["sources"][name], expected.shape), expected)

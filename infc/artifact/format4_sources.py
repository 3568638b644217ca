"""Migrates the linked weights of format 4, whose "recipes" were flags that applied in a fixed order."""

from typing import Any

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

Json = dict[str, Any]


def upgrade_link(link: Json, weights: Json) -> None:
    recipes = link["format4_recipes"] = link.pop("recipes")
    link["sources"] = {name: _source(recipe, weights[name]) for name, recipe in recipes.items()}


def _tensor(place: Json) -> TensorRef:
    return TensorRef(file=place["file"], name=place["tensor"], extent=place["extent"])


def _source(recipe: Json, weight: Json) -> WeightSource:
    if recipe["members"]:
        first, *others = (_source(member, weight) for member in recipe["members"])
        return first.then(Stack(rows=recipe["expert_rows"], others=tuple(others)))
    encoding = recipe["encoding"] and Encoding(
        name=recipe["encoding"],
        format=recipe["format"],
        columns=weight["shape"][1],
        parts={name: _tensor(place) for name, place in recipe["parts"].items()},
        settings=recipe["settings"],
    )
    source = WeightSource(tensor=_tensor(recipe), encoding=encoding)
    if recipe["continued"]:
        other = WeightSource(tensor=_tensor(recipe["continued"]), encoding=encoding)
        source = source.then(Concatenate(rows=recipe["extent"]["shape"][0], other=other))
    if recipe["transposed"]:
        source = source.then(Transpose())
    if recipe["rotary_heads"]:
        width = recipe["extent"]["shape"][0] // recipe["rotary_heads"]
        source = source.then(Permute(ranges=((0, width, 2), (1, width, 2))))
    for runs, axis in (recipe["row_runs"], 0), (recipe["column_runs"], 1):
        if runs:
            source = source.then(Permute(ranges=[(*run, 1) for run in runs], axis=axis))  # type: ignore[arg-type]
    # The biases of a layer's experts are a table with a row for each.
    is_bias = recipe["expert_rows"] and weight["format"] == "table"
    source = source.then(Slice(start=recipe["first_row"], step=recipe["row_step"], axis=1 if is_bias else 0))
    if recipe["expert_rows"] and not is_bias:
        source = source.then(Stack(rows=recipe["expert_rows"]))
    if stored_as := recipe["stored_as"]:
        return source.then(MapValues(offset=-1) if stored_as == "plus_one" else MapValues(scale=-1, log=True))
    return source

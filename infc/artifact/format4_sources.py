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
from infc.build_cache.store import digest

Json = dict[str, Any]


def migrate_links(document: Json) -> Json:
    """The `links` of format 5, for a manifest of format 4."""
    quantizers = [document["files"][each["file"]]["sha256"] for each in document["quantizers"]] or [None]
    links = {}
    for program, link in document["links"].items():
        weights, recipes = document["programs"][program]["weights"], link["recipes"]
        sources = {name: _source(recipe, weights[name]) for name, recipe in recipes.items()}
        # Later loads may have nothing but the build cache, whose keys were hashes of the recipes.
        packed: dict[str, list[object]] = {}
        for name in sorted(recipes, key=lambda name: (weights[name]["format"] == "table", name)):
            hashes = [link["files"][file]["sha256"] for file in sorted(sources[name].files)]
            facts = name, weights[name]["format"], weights[name]["shape"], recipes[name], hashes
            packed.setdefault(weights[name]["file"], []).append(facts)
        keys = {
            f"{quantizer}/{file}": digest(document["weight_layout"], 1, quantizer, facts)
            for quantizer in quantizers
            for file, facts in packed.items()
        }
        links[program] = link | {"sources": sources, "format4_keys": keys}
        del links[program]["recipes"]
    return links


def _tensor(place: Json) -> TensorRef:
    return TensorRef(file=place["file"], name=place["tensor"], extent=place["extent"])


def _source(recipe: Json, weight: Json) -> WeightSource:
    if recipe["members"]:
        first, *others = (_source(member, weight) for member in recipe["members"])
        return first.then(Stack(rows=recipe["expert_rows"], others=tuple(others)))
    source = WeightSource(tensor=_tensor(recipe))
    if recipe["encoding"]:
        encoding = Encoding(
            name=recipe["encoding"],
            format=recipe["format"],
            columns=weight["shape"][1],
            parts={name: _tensor(place) for name, place in recipe["parts"].items()},
            settings=recipe["settings"],
        )
        source = WeightSource(tensor=source.tensor, encoding=encoding)
    if recipe["continued"]:
        other = WeightSource(tensor=_tensor(recipe["continued"]), encoding=source.encoding)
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

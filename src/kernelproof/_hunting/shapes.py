"""The shapes at which a contract may be hunted."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from hypothesis import assume, reject
from hypothesis import strategies as st
from pydantic import ValidationError

from kernelproof._model.contract import Contract
from kernelproof._schema.load import load_contract
from kernelproof.operations._attention_batch import AttentionShape
from kernelproof.operations._kv_batch import KvReadShape
from kernelproof.operations._operation import Shape

_MOST_ELEMENTS = 1 << 18  # many small cases find more than a few large ones
_TILES = (1, 1, 16, 32, 64, 128)
_Fields = dict[str, Any]


def listed(contract: Contract) -> list[Shape]:
    return [shape.complete() for shape in (*contract.shapes, *contract.probe_shapes)]


def is_open(contract: Contract) -> bool:
    """Says whether its shapes are samples of a range: it has probe shapes, and narrows no parent's."""
    return bool(contract.probe_shapes) and all(
        load_contract(name).shapes == contract.shapes for name in contract.lineage
    )


@st.composite
def between(draw: st.DrawFn, examples: list[Shape]) -> Shape:
    """Draws a shape with sizes within the examples' range, and other fields as some example has them."""
    examples = [each for each in examples if each.elements() <= _MOST_ELEMENTS] or examples
    model = type(examples[0])
    fields: _Fields = {}
    for name, step in _steps(model).items():
        seen = [getattr(example, name) for example in examples]
        if None in seen:  # the shape derives it from the others
            continue
        if isinstance(seen[0], list):
            counts, sizes = list(map(len, seen)), [size for each in seen for size in each]
            fields[name] = draw(st.lists(_size(sizes, step), min_size=min(counts), max_size=max(counts)))
        else:
            is_size = type(seen[0]) is int
            fields[name] = draw(_size(seen, step) if is_size else st.sampled_from(list(dict.fromkeys(seen))))
    if issubclass(model, KvReadShape | AttentionShape):  # independent fields would seldom be valid
        fields |= _read_relations(draw, fields, examples)
    if model is AttentionShape:  # what some examples leave out is a kind of mask, and is not derived
        kind = draw(st.sampled_from(examples))
        fields |= kind.model_dump(include={"causal", "sinks", "value_size"})
        fields["window"] = (most := kind.model_dump()["window"]) and draw(_size([1, most], 1))
    try:
        shape = model.model_validate(fields)
    except ValidationError:
        reject()
    assume(shape.elements() <= max(_MOST_ELEMENTS, min(example.elements() for example in examples)))
    return shape


def smaller(shape: Shape, name: str) -> Iterator[Shape]:
    """Yields the shape with one size cut to its least, and then cut by less and less."""
    size, step = getattr(shape, name), _steps(type(shape))[name]
    cut = size // step - 1 if isinstance(size, int) else 0
    while cut > 0:
        with suppress(ValidationError):
            yield shape.model_validate(shape.model_dump() | {name: size - cut * step})
        cut //= 2


@cache
def _steps(model: type[Shape]) -> dict[str, int]:
    """Gives the number of which each field must be a multiple."""
    return {
        name: schema.get("anyOf", [schema])[0].get("multipleOf", 1)
        for name, schema in model.model_json_schema()["properties"].items()
    }


@st.composite
def _size(draw: st.DrawFn, seen: list[int], step: int) -> int:
    """Draws a size of any order of magnitude, often on or beside a multiple of a tile."""
    least, most = min(seen) // step, max(seen) // step
    reach = 4 ** draw(st.integers(1, (most.bit_length() + 1) // 2))
    size = draw(st.integers(least, min(least + reach, most)))
    if (tile := draw(st.sampled_from(_TILES))) > 1 and step == 1 and 2 * size > tile:
        size = min(max(round(size / tile) * tile + draw(st.integers(-1, 1)), least), most)
    return size * step


def _read_relations(draw: st.DrawFn, fields: _Fields, examples: list[Any]) -> _Fields:
    most = max(max(example.query_counts) for example in examples)
    return {
        "queries": [draw(_size([1, min(length, most)], 1)) for length in fields["lengths"]],
        "heads": max(fields["heads"] // fields["kv_heads"], 1) * fields["kv_heads"],
    }

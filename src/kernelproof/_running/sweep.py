"""The sweep: one probe at sizes around the edges of tiles, along each dimension that a contract lets vary."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from kernelproof._errors import InputError
from kernelproof._model.case import Sweep
from kernelproof._model.contract import Contract
from kernelproof._model.job import Outcome
from kernelproof._model.result import WRONG_IF_UNDECLARED, CaseResult
from kernelproof.operations._operation import Shape
from kernelproof.operations._sweep import ALWAYS, Dimension, SweepSizes, dimensions

# Both are past the usual single tile and far from the edge of any. Each has a share of a smaller range.
_SCOUTS = ((149, 0.55), (277, 0.9))
_PAST_A_TILE = 21
_LARGE_BATCH = 512
_MOST_FOR_EVERY_PROBE = 1 << 20  # elements
_MOST_SLOW_ELEMENTS, _MOST_SLOW_TERMS = 1 << 23, 1 << 29
_MOST_ELEMENTS = 1 << 25  # unless the contract has a larger shape


class Swept(NamedTuple):
    shape: Shape
    label: str  # of the shape
    probe: str
    sweep: Sweep


# Finding a case by its id plans all of them, and a campaign does so for each.
_PLANNED: dict[tuple[object, ...], list[Swept]] = {}


def planned_sweep(contract: Contract) -> list[Swept]:
    key = contract.digest, contract.operation.shape, repr((contract.shapes, contract.probe_shapes))
    if key not in _PLANNED:
        _PLANNED[key] = [] if contract.sweep is False else list(_plan(contract))
    return _PLANNED[key]


def excuse(sweep: Sweep, result: CaseResult, outcome: Outcome) -> None:
    """Turns a failure into a skip where the kernel only showed that it is not made for an undeclared size."""
    if sweep.required or not result.findings:
        return
    ran = outcome.runs or outcome.violations or outcome.spoiled
    if outcome.status in ("refused", "raised") and not ran:
        result.reason = f"it refuses some sizes of `{sweep.dimension}` that the contract does not declare"
    elif sweep.scouts:
        result.reason = (
            f"{WRONG_IF_UNDECLARED} `{sweep.dimension}` unlike the contract's, so it is taken to be not made "
            "for them, and the other sizes like them did not run; `sweep = true` requires them"
        )
    else:
        result.notes.append(
            "The contract's shapes do not list this size. If the kernel is not meant for it, make it refuse, "
            f"or give the contract `sweep = {{ {sweep.dimension} = LARGEST }}`."
        )
        return
    result.notes.append(outcome.message or result.findings[0].message)
    result.verdict, result.waived, result.findings, result.wrong = "skipped", True, [], None


def _plan(contract: Contract) -> Iterator[Swept]:
    operation = contract.operation
    declared = [shape.complete() for shape in (*contract.shapes, *contract.probe_shapes)]
    seen, most = {shape.label for shape in declared}, max(_MOST_ELEMENTS, *(s.elements() for s in declared))
    for dimension in dimensions(contract.shapes[0], contract.shapes, contract.probe_shapes):
        wants_batch, octaves = dimension.counts_rows, set(map(_octave, dimension.declared))
        for shape, sweep in _along(contract, dimension):
            label = shape.label
            if label in seen or shape.elements() > most or not _is_valid(contract, shape):
                continue
            seen.add(label)
            names, size = [operation.swept_probe], dimension.size_of(shape)
            # Engines take another path for a large batch, so the first one gets the other probes too.
            if wants_batch and size >= _LARGE_BATCH and not sweep.scouts:
                wants_batch, small = False, shape.elements() <= _MOST_FOR_EVERY_PROBE
                names += [probe.name for probe in operation.probes if small or probe.everywhere]
            # Any octave of sizes may have a path of its own, with its own roundings and casts.
            if _octave(size) not in octaves and not (sweep.scouts or dimension.is_batched):
                octaves.add(_octave(size))
                names += [
                    operation.probes[0].name,
                    *(each.name for each in operation.probes if each.everywhere),
                ]
            first, *others = dict.fromkeys(names)
            modest = shape.elements() <= _MOST_SLOW_ELEMENTS and shape.terms() <= _MOST_SLOW_TERMS
            yield Swept(shape, label, first, replace(sweep, foremost=sweep.foremost and modest))
            yield from (Swept(shape, label, name, replace(sweep, foremost=False)) for name in others)


def _octave(size: int) -> int:
    """Numbers the ranges of sizes that each end at a power of two."""
    return (size - 1).bit_length()


def _along(contract: Contract, dimension: Dimension) -> Iterator[tuple[Shape, Sweep]]:
    """Yields first the sizes that are aligned as the declared ones are, and then the finer ones."""
    name, limits = dimension.name, contract.sweep if isinstance(contract.sweep, dict) else {}
    most, grid = limits.get(name, math.inf), math.gcd(*dimension.declared)
    varies = len(dimension.declared) > 1 or name in limits
    if not (varies or (dimension.counts_tokens and grid > 1)):
        return
    unbounded = dimension.counts_tokens or contract.sweep is True or name in limits
    top = math.inf if unbounded else max(dimension.declared)
    tiles = {} if unbounded else _tile_scouts(max(dimension.declared), grid)

    def stage(step: int, allowed: Callable[[int], bool], *behind: str) -> Iterator[tuple[Shape, Sweep]]:
        for past in (False, True):
            sizes = SweepSizes.in_steps(step, lambda n: n <= most and allowed(n) and (n > top) == past)  # noqa: B023
            for shape in dimension.shapes(sizes) if sizes.edges else ():
                size = dimension.size_of(shape)
                gates = (*behind, *(f"{name} {scout}" for scout, tile in tiles.items() if size > tile))
                required = contract.sweep is True and not gates
                yield shape, Sweep(name, required, behind=gates, foremost=size in sizes.edges[:ALWAYS])

    earlier: tuple[str, ...] = ()
    for scout in tiles:
        gate = f"{name} {scout}"
        for shape in dimension.shapes(SweepSizes((scout,)))[-1:]:
            yield shape, Sweep(name, scouts=gate, behind=earlier[:-1], overrules=earlier[-1:], foremost=True)
        earlier += (gate,)
    if varies:
        yield from stage(grid, lambda size: True)
    for step in (each for each in range(1, grid + (not varies)) if grid % each == 0):
        scouts = [each for each in _ragged_scouts(min(most, top), step, grid) if 0 < each <= most]
        shapes = [shape for scout in scouts for shape in dimension.shapes(SweepSizes((scout,)))[-1:]]
        if shapes and _is_valid(contract, shapes[0]):
            behind = () if contract.sweep is True else (name,)
            if behind:
                yield shapes[0], Sweep(name, scouts=name, foremost=True)
                for shape in shapes[1:]:
                    yield shape, Sweep(name, scouts=f"{name} again", overrules=behind, foremost=True)
            yield from stage(step, lambda size: not varies or size % grid > 0, *behind)
            return


def _ragged_scouts(most: float, step: int, grid: int) -> Iterator[int]:
    """Gives odd multiples of `step` that are none of `grid`, as far as the two differ."""
    for size, share in _SCOUTS:
        scout = (-(-int(min(size, most * share)) // step) | 1) * step
        while scout % grid == 0 and step < grid:
            scout += 2 * step
        yield scout


def _tile_scouts(top: int, grid: int) -> dict[int, int]:
    """Maps scouts to the tiles that they overflow: the largest declared size, and powers of two above it."""
    tiles = [top, *(1 << bit for bit in range(top.bit_length(), 13))] if top <= 1 << 12 else []
    scouts: dict[int, int] = {}
    for tile in tiles:
        scouts.setdefault(-(-(tile + min(_PAST_A_TILE, tile // 3 + 1)) // grid) * grid, tile)
    return scouts


def _is_valid(contract: Contract, shape: Shape) -> bool:
    """Says whether the operation takes this shape. A user's formula may need an unstated multiple."""
    try:
        contract.operation.shape.model_validate(shape.model_dump(exclude_none=True))
        if contract.is_own:
            contract.operation.formula.at(shape, contract.numerics)
    except (ValidationError, InputError):
        return False
    return True

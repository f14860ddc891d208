"""Planning a contract's cases, and building their operands."""

import re
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np
from pydantic import ValidationError

from kernelproof._model.case import Case
from kernelproof._model.contract import Contract, Layout
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.operations._operation import Arguments, Numerics, Operands, Probe, Shape
from kernelproof.oracles._envelope import EXACT

from .sweep import Swept, planned_sweep

STAND_IN_BANK_CASES = 4
BROADCAST = "broadcast"
_MOST_FOR_EVERY_PROBE = 1 << 24
_ROWS_FOR_A_PROBE, _SEEDS_APART = 16, 1_000_000


def plan(contract: Contract, count: int | None, seed: int, large: bool = False) -> list[Case]:
    """Gives `count` bank cases, every probe and the sweep, and then a few cases at the stand-in shapes."""
    return _plan(contract, count, seed, large, planned_sweep(contract))


def _plan(contract: Contract, count: int | None, seed: int, large: bool, swept: list[Swept]) -> list[Case]:
    count = contract.cases if count is None else count
    large |= bool(contract.choice)  # whose whole tile is large only for an emulator
    further = contract.probe_shapes + (contract.large_shapes if large else ())
    cases = _at(contract, contract.shapes, further, count, seed)
    cases += _drawn_again(contract, seed) + [_swept(each, seed) for each in swept]
    if contract.interpreter_shapes:
        small = _at(contract, contract.interpreter_shapes, (), min(count, STAND_IN_BANK_CASES), seed)
        cases += [replace(case, stand_in=True) for case in small]
    if named := contract.stated.get("probes"):
        cases = [
            case for case in cases if case.kind == "bank" or (case.kind == "probe" and case.name in named)
        ]
    by_id: dict[str, Case] = {}
    for case in cases:
        by_id.setdefault(case.id, case)
    return list(by_id.values())


def find(contract: Contract, case_id: str) -> Case | None:
    """Gives the case with this id. Any entry of the bank may meet any shape, as it does in a campaign."""
    if not (parts := re.fullmatch(r"(?:bank-(\d{1,9}))?.*-seed(\d{1,100})", case_id)):
        return None
    seed = int(parts[2])
    if parts[1]:
        cases = [
            Case("bank", shape, seed, entry=int(parts[1]), stand_in=shape not in contract.shapes)
            for shape in (*contract.shapes, *contract.interpreter_shapes)
        ]
    else:
        cases = [_swept(each, seed) for each in planned_sweep(contract) if each.label in case_id]
        if not any(case.id == case_id for case in cases):
            cases = _plan(contract, 0, seed, True, []) + _at_the_sides_in(case_id, contract, seed)
    return next((case for case in cases if case.id == case_id), None)


def at_sides(contract: Contract, rows: int, columns: int, seed: int) -> list[Case]:
    """Gives the probes of each shape that leaves its matrix to the bank, for a matrix of these sides.

    A shape has none if the operation does not take those sides.
    """
    cases, (first, *others) = [], contract.operation.probes
    for shape in contract.shapes:
        given = shape.model_dump(exclude_none=True)
        sides = dict(zip(shape.left_to_the_bank, (rows, columns), strict=False))
        if sides.keys() <= given.keys():
            continue
        with suppress(ValidationError):
            whole = type(shape).model_validate(sides | given)
            is_vast = whole.elements() > _MOST_FOR_EVERY_PROBE
            probes = [first, *(each for each in others if each.everywhere and not is_vast)]
            cases += [Case("probe", whole, seed, each.name, further=True) for each in probes]
    return cases


def _at_the_sides_in(case_id: str, contract: Contract, seed: int) -> list[Case]:
    names = contract.shapes[0].left_to_the_bank
    sizes = [re.findall(rf"-{name.replace('_', '')}(\d{{1,9}})(?=-)", case_id) for name in names]
    return at_sides(contract, int(sizes[0][-1]), int(sizes[1][-1]), seed) if sizes and all(sizes) else []


def build(contract: Contract, case: Case, bank: Bank) -> Operands:
    if case.operands:
        return case.operands()
    if case.kind == "bank":
        return contract.operation.from_bank(bank, Draw(case.entry, case.seed), case.shape, contract.numerics)
    arguments = probe_arguments(contract, case, 0)
    if (case.kind, case.name) == ("views", BROADCAST):  # the first operand and any scales repeat one row
        for name, value in arguments.items():
            if isinstance(value, np.ndarray) and (name == next(iter(arguments)) or name.endswith("scale")):
                value[1:] = value[0]
    return Operands(
        contract.operation.refusals[case.name](arguments) if case.kind == "refusal" else arguments
    )


def is_lean(contract: Contract, shape: Shape) -> bool:
    """Says whether the shape is there for its size alone, and so gets one probe and few calls."""
    vast = shape in contract.probe_shapes and shape.elements() > _MOST_FOR_EVERY_PROBE
    return shape not in contract.shapes and (vast or shape in contract.large_shapes)


def other_contents(contract: Contract, case: Case, own: Arguments) -> Arguments:
    """Gives sound arguments of a probe's shapes with other values, in which even an epsilon matters."""
    other = probe_arguments(contract, case, 1)
    same = [name for name, value in own.items() if isinstance(value, float) and value == other[name]]
    return other | {name: own[name] + 2.0**16 for name in same}


def numerics_of(contract: Contract, case: Case) -> Numerics:
    exact = case.is_probe and probe_of(contract, case).exact
    return replace(contract.numerics, accumulator=EXACT) if exact else contract.numerics


def _swept(swept: Swept, seed: int) -> Case:
    return Case("probe", swept.shape, seed, swept.probe, further=True, sweep=swept.sweep)


def _at(
    contract: Contract, shapes: tuple[Shape, ...], further: tuple[Shape, ...], count: int, seed: int
) -> list[Case]:
    first, *others = contract.operation.probes
    complete = [shape.complete() for shape in shapes]
    by_dtype = {shape.input_dtype: shape for shape in reversed(complete)}
    main = list(dict.fromkeys(shape.input_dtype for shape in complete))
    own = {shape.label for shape in shapes}
    everywhere = [shape for shape in (*shapes, *further) if not is_lean(contract, shape)]
    return [
        *(Case("bank", shapes[i % len(shapes)], seed, entry=i) for i in range(count)),
        *(Case("probe", shape.complete(), seed, first.name) for shape in shapes),
        *(Case("probe", shape.complete(), seed, first.name, further=True) for shape in further),
        *(
            Case("probe", shape.complete(), seed, probe.name, further=shape.label not in own)
            for probe in others
            for shape in everywhere
            if probe.everywhere
        ),
        *(Case("probe", by_dtype[dtype], seed, probe.name) for probe in others for dtype in main),
        Case("state", complete[0], seed),
        *_views(contract, complete, further, seed),
        *(Case("refusal", complete[0], seed, word) for word in contract.refuses),
    ]


def _drawn_again(contract: Contract, seed: int) -> list[Case]:
    """Gives further draws of the probes that spread their values over rows, if the first shape has few."""
    names, shape = contract.operation.spread_over_rows, contract.shapes[0].complete()
    if not names or contract.choice:
        return []
    draws = range(1, -(-_ROWS_FOR_A_PROBE // shape.model_dump()["m"]))
    return [Case("probe", shape, seed + _SEEDS_APART * draw, name) for name in names for draw in draws]


def _views(contract: Contract, shapes: list[Shape], further: tuple[Shape, ...], seed: int) -> list[Case]:
    """Gives the cases that pass operands in the contract's other layouts."""
    layouts = set(contract.layouts or get_args(Layout))
    cases = []
    if layouts - {"contiguous", BROADCAST}:
        cases += [Case("views", shape, seed) for shape in {s.rank: s for s in reversed(shapes)}.values()]
        cases += [Case("views", shape, seed, further=True) for shape in _roundest(further)]
    if BROADCAST in layouts:
        batched = [shape for shape in shapes if shape.batched]
        cases += [Case("views", shape, seed, BROADCAST) for shape in batched[:1]]
    return cases


def _roundest(shapes: tuple[Shape, ...]) -> list[Shape]:
    """Gives the small shape, if there is one, that is likeliest to take a kernel's path for aligned sizes."""

    def twos(shape: Shape) -> list[int]:
        sizes = np.hstack([each for each in shape.model_dump().values() if isinstance(each, int | list)])
        return sorted(sizes & -sizes)

    complete = (shape.complete() for shape in shapes)
    small = [shape for shape in complete if shape.elements() <= 1 << 14 and twos(shape)[0] > 1]
    return [max(small, key=twos)] if small else []


def probe_of(contract: Contract, case: Case) -> Probe:
    operation = contract.operation
    if case.kind == "probe":
        return next(probe for probe in operation.probes if probe.name == case.name)
    return operation.for_behaviour or operation.probes[0]


def probe_arguments(contract: Contract, case: Case, stream: int) -> Arguments:
    rng = np.random.default_rng([zlib.crc32(case.id.encode()), stream])
    return probe_of(contract, case).build(case.shape, contract.numerics, rng)

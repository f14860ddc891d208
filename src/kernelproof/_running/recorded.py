"""Recorded calls as the cases of a contract."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import numpy as np

from kernelproof._checks.judge import Standard
from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._recording.binding import bind
from kernelproof._recording.reading import Call, call_files, read_call
from kernelproof.fixtures._bank import Provenance
from kernelproof.operations._operation import Arguments, Operands, Shape

from .cases import probe_arguments

# Each operand's dtype, or `a number`, and its rank where that is fixed.
Kinds = dict[str, tuple[str, int | None]]
_INTEGER = "an integer"


class CallShape(Shape):
    """What the run loop needs to know of a call's size."""

    name: str
    largest: int  # the elements of its largest tensor, or 0 for a call with no tokens
    dtype: str | None = None  # as the contract's shapes name it

    def elements(self) -> int:
        return self.largest


def recorded_cases(contract: Contract, place: str) -> list[Case]:
    """Gives a case for each call, the smallest first. Raises InputError if one does not fit the operation."""
    kinds, cases = _kinds_by_dtype(contract), []
    for path in call_files(Path(place)):
        dtype, arguments = _fitted(read_call(path), contract, kinds)
        cases.append(case_of(path, arguments, dtype, partial(_operands, path, contract, kinds)))
    return sorted(cases, key=lambda case: case.shape.elements())


def case_of(path: Path, arguments: Arguments, dtype: str | None, operands: Callable[[], Operands]) -> Case:
    """Gives the case of one file, which is read again when its turn comes."""
    name = path.stem.removeprefix("call-")
    sizes = {key: each.size for key, each in arguments.items() if isinstance(each, np.ndarray)}
    first = min(sizes, key=lambda key: "." in key)  # an attribute, such as self.weight, comes last
    shape = CallShape(name=name, largest=max(sizes.values()) if sizes[first] else 0, dtype=dtype)
    return Case("call", shape, 0, name, operands=operands)


def provenance_of(arguments: Arguments) -> Provenance:
    """Says what the tensors of a call are, as in `x bfloat16[4,64] strides (1,4)`."""
    words = []
    for name, each in arguments.items():
        if isinstance(each, np.ndarray):
            strides = (
                "" if each.flags.c_contiguous else f" strides {[s // each.itemsize for s in each.strides]}"
            )
            words.append(f"{name} {each.dtype.name}{list(each.shape)}{strides}")
    return Provenance("recorded", "; ".join(words), "recorded")


def standard_of_call(contract: Contract, case: Case, operands: Operands) -> Standard:
    """Gives what a kernel is held to. The contract's limits bind, as on a bank, where all is finite."""
    try:
        dense = {
            n: np.asarray(v, order="C") if isinstance(v, np.ndarray) else v
            for n, v in operands.arguments.items()
        }
        reference = contract.operation.expect(dense, contract.numerics)
    except (InputError, ValueError, IndexError) as error:
        what = operands.provenance.weights if operands.provenance else ""
        raise InputError(f"{case.id} ({what}) does not fit {contract.name}: {error}") from None
    binds = bool(contract.implementation.limits(case.shape.input_dtype)) and all(
        each.unjudged is None and np.isfinite(each.value).all() for each in reference.outputs
    )
    return Standard(contract, case.shape.input_dtype, reference, binds, {}, False)


@contextmanager
def fitting(call: Call, name: str) -> Iterator[None]:
    """Names the call in any error that keeps it from being judged."""
    try:
        yield
    except (ValueError, InputError) as error:
        raise InputError(f"{call.path}, a call of {call.function}, does not fit {name}: {error}") from None


def _operands(path: Path, contract: Contract, kinds: dict[str | None, Kinds]) -> Operands:
    _, arguments = _fitted(read_call(path), contract, kinds)
    return Operands(arguments, provenance_of(arguments), keeps_strides=True)


def _kinds_by_dtype(contract: Contract) -> dict[str | None, Kinds]:
    """Gives the operation's signature for each input dtype, as its smallest probe shows it."""
    found: dict[str | None, Kinds] = {}
    shapes = [each.complete() for each in (*contract.shapes, *contract.interpreter_shapes)]
    for shape in sorted(shapes, key=lambda each: each.elements()):
        if shape.input_dtype not in found:
            example = probe_arguments(contract, Case("probe", shape, 0, contract.operation.probes[0].name), 0)
            found[shape.input_dtype] = {
                name: (_kind(value, _INTEGER), np.ndim(value) if shape.rank is None else None)
                for name, value in example.items()
            }
    return found


def _fitted(call: Call, contract: Contract, kinds: dict[str | None, Kinds]) -> tuple[str | None, Arguments]:
    """Gives the call's input dtype, and its arguments under the operation's names."""
    names = next(iter(kinds.values()))
    with fitting(call, contract.name):
        signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
        arguments = dict(bind(call, signature).arguments)
        for name, value in arguments.items():
            kind = _kind(value, names[name][0])
            if kind not in (allowed := dict.fromkeys(each[name][0] for each in kinds.values())):
                raise ValueError(f"`{name}` is {kind}, and must be {' or '.join(allowed)}")
            kinds = {dtype: each for dtype, each in kinds.items() if each[name][0] == kind}
            if not isinstance(value, np.ndarray):
                arguments[name] = value if kind == _INTEGER else float(np.float32(value))
            elif (rank := names[name][1]) not in (None, value.ndim):
                raise ValueError(
                    f"`{name}` has the shape {list(value.shape)}, and must have {rank} dimensions"
                )
    return next(iter(kinds)), arguments


def _kind(value: Any, wanted: str) -> str:
    """Says what a value is. An integer counts as a number unless an integer is wanted."""
    if type(value) in (int, bool) and wanted == _INTEGER:
        return _INTEGER
    if isinstance(value, np.ndarray):
        return f"a tensor of {value.dtype.name}"
    return "a number" if type(value) in (int, float) else repr(value)[:60]

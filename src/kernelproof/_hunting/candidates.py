"""What a hunt tries: a probe at some shape and seed, with parts of its operands zeroed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._running.cases import probe_arguments
from kernelproof.operations._operation import Operands, Shape
from kernelproof.oracles._rounding import bits

from .shapes import between, is_open, listed

_EIGHTHS = 8


@dataclass(frozen=True)
class Zeros:
    """Slices of an operand, from `start` to `stop` as shares of an axis, so that they suit any shape."""

    operand: str
    axis: int
    start: float
    stop: float

    def of(self, array: np.ndarray) -> np.ndarray:
        size = array.shape[self.axis]
        return bits(array).swapaxes(0, self.axis)[int(self.start * size) : int(self.stop * size)]


@dataclass(frozen=True)
class HuntCase:
    case: Case
    zeros: tuple[Zeros, ...] = ()

    def as_case(self, contract: Contract) -> Case:
        def operands() -> Operands:
            arguments = probe_arguments(contract, self.case, 0)
            for each in self.zeros:
                each.of(arguments[each.operand])[...] = 0
            return Operands(arguments)

        further = self.case.shape not in [shape.complete() for shape in contract.shapes]
        return replace(self.case, further=further, operands=operands)


def whole_axes(contract: Contract) -> list[Zeros]:
    return [Zeros(name, axis, 0, 1) for name, axes in contract.operation.zeroable.items() for axis in axes]


def candidates(contract: Contract, given: Sequence[Shape]) -> st.SearchStrategy[HuntCase]:
    """Gives a strategy that draws cases at the given shapes, and for an open contract mostly at others."""
    shapes = st.sampled_from([shape.complete() for shape in given])
    free = between(listed(contract)) if is_open(contract) else shapes
    names, axes = [probe.name for probe in contract.operation.probes], whole_axes(contract)

    @st.composite
    def candidate(draw: st.DrawFn) -> HuntCase:
        shape = draw(shapes if draw(_one_in(8)) else free)
        name, seed = draw(st.sampled_from(names)), draw(st.integers(0, (1 << 32) - 1))
        case = Case("probe", shape, seed, name)
        # These two call the kernel many times.
        if draw(_one_in(20)):
            case = Case("state" if draw(_one_in(4)) else "views", shape, seed)
        if not axes or not draw(_one_in(3)):
            return HuntCase(case)
        whole, start = draw(st.sampled_from(axes)), draw(st.integers(0, _EIGHTHS - 1))
        stop = draw(st.integers(start + 1, _EIGHTHS))
        return HuntCase(case, (Zeros(whole.operand, whole.axis, start / _EIGHTHS, stop / _EIGHTHS),))

    return candidate()


def _one_in(count: int) -> st.SearchStrategy[bool]:
    """Gives a strategy that is true once in so many draws, and that shrinks to False."""
    return st.sampled_from([False] * (count - 1) + [True])

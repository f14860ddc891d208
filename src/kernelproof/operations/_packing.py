"""How an operation holds its weight matrix: as bfloat16, or as FP8 codes with scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kernelproof import oracles
from kernelproof.oracles._formats import Format
from kernelproof.oracles._quantizers import GROUP
from kernelproof.oracles._tape.packed import Packed

from . import _formula as kp
from ._formula.operands import Operand
from ._formula.shapes import shape_model
from ._operation import Arguments, Numerics, Operation, Probe


class Product(Protocol):
    """The shape of a product of x [m, k] and weights [n, k]."""

    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Packing:
    """A way to hold weights: plain if it has no `prepack`, and else with a scale for each row or group."""

    prepack: Callable[..., tuple[np.ndarray, np.ndarray]] | None
    group: int | None = None

    def fmt(self, numerics: Numerics) -> Format | None:
        return numerics.fmt if self.prepack else None

    def groups(self, k: int) -> int:
        return k // self.group if self.group else 1

    def declared(self, weight: str = "weight", scale: str = "scale") -> dict[str, Operand]:
        if self.prepack is None:
            return {weight: kp.weights("n", "k")}
        return {weight: kp.weights("n", "k", dtype="fp8"), scale: kp.scales(weight, (1, self.group))}

    def product(
        self,
        formula: Callable[..., Any],
        operands: dict[str, Operand],
        probes: Sequence[Probe],
        kimi: bool,
        **fields: Any,
    ) -> Operation:
        """Gives an operation around a product with these weights. With `kimi`, a shape must give n and k."""
        definition = kp.operation(operands, multiple_of={"k": self.group or 1})(formula)
        shape = shape_model(definition._signature, "mnk", required=kimi)
        return definition._built_in(probes, shape=shape, faults=f"fused:{fields['name']}", **fields)

    def pack(self, weight: np.ndarray, numerics: Numerics) -> Packed:
        if self.prepack is None:
            return Packed(weight)
        codes, scale = self.prepack(weight, fmt=numerics.fmt.name)
        return Packed(codes.view(numerics.fmt.dtype), scale.reshape(len(codes), -1))

    def arguments(self, weights: Packed, weight: str = "weight", scale: str = "scale") -> Arguments:
        """Gives the weights as a kernel takes them."""
        if weights.scale is None:
            return {weight: weights.data}
        return {weight: weights.data, scale: weights.scale if self.group else weights.scale[:, 0].copy()}


PLAIN = Packing(None)
ROW = Packing(oracles.prepack_row)
GROUP64 = Packing(oracles.prepack_group64, GROUP)

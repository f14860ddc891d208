"""How an operation holds its weight matrix: as bfloat16, or as FP8 codes with scales."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelproof import oracles
from kernelproof.oracles._dot import GROUP, Weights
from kernelproof.oracles._formats import Format
from kernelproof.oracles._rounding import bits

from ._operation import Arguments, Numerics


@dataclass(frozen=True)
class Packing:
    prepack: Callable[..., tuple[np.ndarray, np.ndarray]] | None
    group: int | None = None

    def fmt(self, numerics: Numerics) -> Format | None:
        return numerics.fmt if self.prepack else None

    def groups(self, k: int) -> int:
        return k // self.group if self.group else 1

    def pack(self, weight: np.ndarray, numerics: Numerics) -> Weights:
        if self.prepack is None:
            return Weights.plain("weight", weight, weight.shape[1])
        codes, scale = self.prepack(weight, fmt=numerics.fmt.name)
        return Weights(codes, scale.reshape(len(codes), -1), numerics.fmt)

    def arguments(self, weights: Weights, weight: str = "weight", scale: str = "scale") -> Arguments:
        """The weights as a kernel takes them."""
        if weights.fmt is None:
            return {weight: weights.data}
        scales = weights.scale if self.group else weights.scale[:, 0].copy()
        return {weight: weights.data.view(weights.fmt.dtype), scale: scales}

    def weights(self, data: np.ndarray, scale: np.ndarray | None, numerics: Numerics) -> Weights:
        """The reverse of `arguments`."""
        if scale is None:
            return Weights.plain("weight", data, data.shape[1])
        return Weights(bits(data), scale.reshape(len(data), -1), numerics.fmt)


PLAIN = Packing(None)
ROW = Packing(oracles.prepack_row)
GROUP64 = Packing(oracles.prepack_group64, GROUP)

"""What an attention kernel loses by rounding its queries and weights for FP8 matrix units."""

from dataclasses import dataclass

import numpy as np

from ._codec import encode
from ._envelope import FEW_ULPS, UNIT
from ._formats import Format

_LEAST_AMAX = 1e-6
_BF16_TRUNCATION = 2.0**-7


@dataclass(frozen=True)
class NarrowProducts:
    """Each query may be quantized to FP8 by its own amax. The weights may be cut to bfloat16, or to FP8."""

    fmt: Format
    fp8_weights: bool

    def queries(self, exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The quantized queries, and how far from those each element may be, as a tie may go either way."""
        scale = np.maximum(np.abs(exact).max(axis=1, keepdims=True), _LEAST_AMAX) / self.fmt.max
        low, high = (
            self.fmt.values[encode(exact / scale * stretch, self.fmt.name).view(np.uint8)] * scale
            for stretch in (1 - FEW_ULPS - 4 * UNIT, 1 + FEW_ULPS + 4 * UNIT)
        )
        # The scale goes through two approximate reciprocals before it multiplies the logits.
        return (low + high) / 2, np.abs(high - low) / 2 + 2 * FEW_ULPS * np.abs(high)

    def weight_rounding(self, weights: np.ndarray, v_scale: float) -> np.ndarray:
        """The most that each weight can change. FP8 weights are scaled by the largest of some tile.

        They may take up the scale of V first, and their amax then has the same floor as a query's.
        """
        if not self.fp8_weights:
            return weights * _BF16_TRUNCATION
        amax = weights.max(axis=1, keepdims=True) * max(1.0, _LEAST_AMAX / (abs(v_scale) or 1.0))
        subnormal = self.fmt.magnitudes[1] / 2 / self.fmt.max * amax
        return np.maximum(weights * 2.0 ** -(self.fmt.mantissa_bits + 1), np.minimum(weights, subnormal))

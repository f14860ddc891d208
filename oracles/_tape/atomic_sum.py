"""A sum that a kernel may keep in a 16-bit type, in any order, as atomic adds to its output do."""

import ml_dtypes
import numpy as np

from .bounds import Bounds, in_float32, settle


def atomic_sum(terms: Bounds, dtype: np.dtype) -> Bounds:
    """Sums the last axis. Each term may cost one rounding of the largest partial sum that any order has.

    That is one rounding more than the adds make, and so covers terms that were merged before their own.
    """
    x, limits = settle(terms), ml_dtypes.finfo(dtype)
    count = np.count_nonzero(x.magnitude, axis=-1)
    peak = np.maximum(x.high.clip(min=0).sum(-1), -x.low.clip(max=0).sum(-1))
    grain = x.grain.min(axis=-1)
    unit, least = float(limits.eps) / 2, float(limits.smallest_subnormal)
    is_exact = (count <= 1) | ((peak * unit <= grain) & (grain >= least))
    radius = np.where(is_exact, 0.0, count * np.maximum(unit * peak, least))
    total = in_float32(x.value.sum(-1), x.low.sum(-1) - radius, x.high.sum(-1) + radius)
    return total.unjudged(peak + radius > float(limits.max))

"""The scales that a quantizer may give a group of zeros, or a group whose exact scale would be subnormal."""

import ml_dtypes
import numpy as np

from ._envelope import FEW_ULPS, TINY

MOST_FLOOR = 0.01  # the largest floor under amax that a contract may declare


def with_floor(amax: np.ndarray, floor: float) -> np.ndarray:
    """Gives the most that a kernel may take for this amax, whether it adds its floor or takes the larger."""
    return (amax + floor) * (1 + FEW_ULPS)


def free_ends(
    amax: np.ndarray, scale: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the groups that may have any finite scale that is large enough, and the ends of that range.

    A kernel may flush a subnormal amax or scale to zero, and then take the group for one of zeros. That
    covers a scale that is kept from falling below 2^-126. All arrays are float64.
    """
    limits = ml_dtypes.finfo(dtype)
    least = float(limits.smallest_subnormal)
    low = np.where(amax < TINY, least, np.maximum(scale * (1 - FEW_ULPS) - least, least))
    return (amax < TINY) | (scale < TINY), low, np.full_like(low, float(limits.max))

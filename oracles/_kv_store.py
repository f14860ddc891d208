"""Writing keys and values into a paged FP8 cache."""

from collections.abc import Callable

import numpy as np

from . import _arguments as check
from ._codec import encode
from ._envelope import TINY
from ._formats import BF16, F16, F32, get_format


def kv_store(
    k: np.ndarray,
    v: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    slot_mapping: np.ndarray,
    k_scale: float,
    v_scale: float,
    *,
    fmt: str = "e4m3",
) -> None:
    """Store fp8(f32(value) / scale) in each token's slot, in place. Slot -1 is skipped."""
    _store((k, v), (k_cache, v_cache), slot_mapping, (k_scale, v_scale), fmt, np.divide)


def kv_store_reciprocal(
    k: np.ndarray,
    v: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    slot_mapping: np.ndarray,
    k_scale: float,
    v_scale: float,
    *,
    fmt: str = "e4m3",
) -> None:
    """`kv_store` with fp8(f32(value) × f32(1 / scale))."""
    _store((k, v), (k_cache, v_cache), slot_mapping, (k_scale, v_scale), fmt, _times_reciprocal)


def _times_reciprocal(values: np.ndarray, scale: np.float32) -> np.ndarray:
    return values * (np.float32(1) / scale)


def _store(
    sources: tuple[np.ndarray, np.ndarray],
    caches: tuple[np.ndarray, np.ndarray],
    slot_mapping: np.ndarray,
    scales: tuple[float, float],
    fmt: str,
    unscale: Callable[[np.ndarray, np.float32], np.ndarray],
) -> None:
    k = check.array("k", sources[0], ("T", "kv_heads", "D"), F32, BF16, F16)
    v = check.array("v", sources[1], k.shape, F32, BF16, F16)
    k_cache = check.codes("k_cache", caches[0], get_format(fmt), ("blocks", "block_size", *k.shape[1:]))
    v_cache = check.codes("v_cache", caches[1], get_format(fmt), k_cache.shape)
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if not cache.flags.writeable:
            raise ValueError(f"{name} must be writable")
    k_scale = check.scalar("k_scale", scales[0], least=TINY)
    v_scale = check.scalar("v_scale", scales[1], least=TINY)
    slots = check.integers("slot_mapping", slot_mapping, (len(k),))
    blocks, block_size = k_cache.shape[:2]
    if (outside := slots[(slots < -1) | (slots >= blocks * block_size)]).size:
        raise ValueError(f"slot {outside[0]} is outside a cache of {blocks * block_size} slots")
    real = slots >= 0
    if len(np.unique(slots[real])) != real.sum():
        raise ValueError("slot_mapping names a slot twice")
    with np.errstate(over="ignore", invalid="ignore"):
        for source, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
            codes = encode(unscale(source[real].astype(F32), np.float32(scale)), fmt)
            cache[np.divmod(slots[real], block_size)] = codes

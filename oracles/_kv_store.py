"""Writing keys and values into a paged FP8 cache."""

from functools import partial

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, F16, F32, get_format
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Value

RECIPROCAL = ("reciprocal", "reciprocal-finite")  # a value is multiplied by the scale's reciprocal
APPROXIMATE = ("approximate", "approximate-finite")  # the quotient may be a few ulps off
_FINITE = ("reciprocal-finite", "approximate-finite")  # an infinite quotient may be stored as anything
_SURELY_FINITE = 2.0**128 * (1 - 2.0**-20)


def formula(
    k: Value,
    v: Value,
    k_cache: Value,
    v_cache: Value,
    slot_mapping: np.ndarray,
    k_scale: Value,
    v_scale: Value,
    *,
    variant: str | None,
) -> None:
    tokens, (block, slot) = locate_slots(slot_mapping, k_cache.shape[1])
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        cache[block, slot] = quantized(x[tokens], scale, variant)


def locate_slots(
    slot_mapping: np.ndarray, block_size: int
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Gives the tokens that are stored, and the block and slot of each."""
    tokens = np.flatnonzero(slot_mapping >= 0)
    return tokens, np.divmod(slot_mapping[tokens], block_size)


def quantized(x: Value, scale: Value, variant: str | None) -> Value:
    """Gives the FP8 codes of x / scale, with the division that the variant names."""
    if variant in RECIPROCAL:
        quotient = kp.f32(x * kp.divide(1, scale))
    else:
        quotient = kp.divide(x, scale, ulps=6 if variant in APPROXIMATE else 0)
    codes = kp.fp8(quotient)
    return kp.provided(codes, abs(quotient) < _SURELY_FINITE) if variant in _FINITE else codes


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
    """Stores fp8(f32(value) / scale) in each token's slot, in place. Slot -1 is skipped."""
    _store((k, v), (k_cache, v_cache), slot_mapping, (k_scale, v_scale), fmt, None)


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
    """Does as `kv_store` does, with fp8(f32(value) × f32(1 / scale))."""
    _store((k, v), (k_cache, v_cache), slot_mapping, (k_scale, v_scale), fmt, "reciprocal")


def _store(
    sources: tuple[np.ndarray, np.ndarray],
    caches: tuple[np.ndarray, np.ndarray],
    slot_mapping: np.ndarray,
    scales: tuple[float, float],
    fmt: str,
    variant: str | None,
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
    stored, places = checked_slots(slot_mapping, len(k), k_cache)
    # Only the codes come from the tape, whose own write would copy a whole cache.
    quantize, fp8 = partial(quantized, variant=variant), get_format(fmt)
    for source, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        (codes,) = results_of(quantize, fp8, x=source[stored], scale=scale)
        cache[places] = codes.view(np.uint8)


def checked_slots(
    slot_mapping: np.ndarray, tokens: int, cache: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Gives `locate_slots`, if the slots are distinct and inside the cache."""
    slots = check.integers("slot_mapping", slot_mapping, (tokens,))
    blocks, block_size = cache.shape[:2]
    if (outside := slots[(slots < -1) | (slots >= blocks * block_size)]).size:
        raise ValueError(f"slot {outside[0]} is outside a cache of {blocks * block_size} slots")
    stored, places = locate_slots(slots, block_size)
    if len(np.unique(slots[stored])) != len(stored):
        raise ValueError("slot_mapping names a slot twice")
    return stored, places

"""Multi-head latent attention (MLA): writing its paged cache, and decoding over it.

A token has one row in the cache, which is the key of every head. Its last 64 channels are rotary, and the
others, the latent, are the value too.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, Format, get_format
from ._kv_read import checked_requests, locate_keys
from ._kv_store import checked_slots, locate_slots, quantized
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Value

ROPE = 64  # rotary channels


def decode_bf16(
    q: Value,
    kv_cache: Value,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: Value,
) -> Value:
    return _attention(q, kv_cache, (block_table, seq_lens, query_start), softmax_scale, 1)


def decode_fp8(
    q: Value,
    kv_cache: Value,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: Value,
    kv_scale: Value,
) -> Value:
    return _attention(q, kv_cache, (block_table, seq_lens, query_start), softmax_scale, kv_scale)


def decode_fp8_q(
    q: Value,
    kv_cache: Value,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: Value,
    kv_scale: Value,
    q_scale: Value,
) -> Value:
    requests = block_table, seq_lens, query_start
    return _attention(q, kv_cache, requests, softmax_scale * q_scale, kv_scale, "fp8-weights")


def _attention(
    q: Value,
    kv_cache: Value,
    requests: tuple[np.ndarray, np.ndarray, np.ndarray],
    scale: Value,
    kv_scale: Value | float,
    *allows: str,
) -> Value:
    """Gives causal attention with the cache's rows as keys, and their latents as values."""
    (block, slot), visible = locate_keys(*requests, kv_cache.shape[1])
    k = kv_cache[block, slot][:, None]
    v = k[..., :-ROPE]
    return kp.attention(
        q, k, v, scale, visible, kv_scale, kv_scale, dtype="bf16", allows=["rounded-splits", *allows]
    )


def store_bf16(kv_c: Value, k_pe: Value, kv_cache: Value, slot_mapping: np.ndarray) -> None:
    _write(kv_c, k_pe, kv_cache, slot_mapping, kp.bf16)


def store_fp8(
    kv_c: Value, k_pe: Value, kv_cache: Value, slot_mapping: np.ndarray, scale: Value, *, variant: str | None
) -> None:
    _write(kv_c, k_pe, kv_cache, slot_mapping, partial(quantized, scale=scale, variant=variant))


def _write(
    kv_c: Value, k_pe: Value, kv_cache: Value, slot_mapping: np.ndarray, convert: Callable[[Value], Value]
) -> None:
    tokens, (block, slot) = locate_slots(slot_mapping, kv_cache.shape[1])
    kv_cache[block, slot] = convert(kp.concatenate([kv_c, k_pe])[tokens])


def mla_decode(
    q: np.ndarray,
    kv_cache: np.ndarray,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: float,
) -> np.ndarray:
    """Gives causal attention over the rows of a bfloat16 cache, rounded once to bfloat16."""
    q = check.array("q", q, ("T", "H", "D"), BF16)
    kv_cache = check.array("kv_cache", kv_cache, ("blocks", "block_size", q.shape[2]), BF16)
    requests = block_table, seq_lens, query_start
    return _decode_result(decode_bf16, get_format("e4m3"), q, kv_cache, requests, softmax_scale)


def mla_decode_fp8(
    q: np.ndarray,
    kv_cache: np.ndarray,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: float,
    kv_scale: float,
    *,
    fmt: str = "e4m3",
) -> np.ndarray:
    """Gives `mla_decode` over `codes × kv_scale`."""
    q, fp8 = check.array("q", q, ("T", "H", "D"), BF16), get_format(fmt)
    kv_cache = check.codes("kv_cache", kv_cache, fp8, ("blocks", "block_size", q.shape[2])).view(fp8.dtype)
    requests = block_table, seq_lens, query_start
    return _decode_result(decode_fp8, fp8, q, kv_cache, requests, softmax_scale, kv_scale=kv_scale)


def mla_decode_fp8_q(
    q: np.ndarray,
    kv_cache: np.ndarray,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: float,
    kv_scale: float,
    q_scale: float,
    *,
    fmt: str = "e4m3",
) -> np.ndarray:
    """Gives `mla_decode_fp8` of the queries `codes × q_scale`."""
    fp8 = get_format(fmt)
    q = check.codes("q", q, fp8, ("T", "H", "D")).view(fp8.dtype)
    kv_cache = check.codes("kv_cache", kv_cache, fp8, ("blocks", "block_size", q.shape[2])).view(fp8.dtype)
    requests = block_table, seq_lens, query_start
    return _decode_result(
        decode_fp8_q, fp8, q, kv_cache, requests, softmax_scale, kv_scale=kv_scale, q_scale=q_scale
    )


def _decode_result(
    formula: Callable[..., Value],
    fmt: Format,
    q: np.ndarray,
    kv_cache: np.ndarray,
    requests: tuple[np.ndarray, np.ndarray, np.ndarray],
    softmax_scale: float,
    **scales: float,
) -> np.ndarray:
    """Checks the requests and the scales, and evaluates a decoding formula."""
    if q.shape[2] <= ROPE:
        raise ValueError(f"q has {q.shape[2]} channels, but needs a latent before its {ROPE} rotary ones")
    operands = {"q": q, "kv_cache": kv_cache, **checked_requests(len(q), kv_cache, *requests)}
    operands["softmax_scale"] = check.scalar("softmax_scale", softmax_scale)
    operands |= {name: check.scalar(name, scale, least=TINY) for name, scale in scales.items()}
    return results_of(formula, fmt, **operands)[0]


def mla_store(kv_c: np.ndarray, k_pe: np.ndarray, kv_cache: np.ndarray, slot_mapping: np.ndarray) -> None:
    """Stores each token's latent and then its rotary channels in its slot, in place. Slot -1 is skipped."""
    rows = _rows(kv_c, k_pe)
    kv_cache = check.array("kv_cache", kv_cache, ("blocks", "block_size", rows.shape[1]), BF16)
    _put(rows, kv_cache, slot_mapping)


def mla_store_fp8(
    kv_c: np.ndarray,
    k_pe: np.ndarray,
    kv_cache: np.ndarray,
    slot_mapping: np.ndarray,
    scale: float,
    *,
    fmt: str = "e4m3",
) -> None:
    """Does as `mla_store` does, and stores fp8(f32(value) / scale)."""
    rows, fp8 = _rows(kv_c, k_pe), get_format(fmt)
    kv_cache = check.codes("kv_cache", kv_cache, fp8, ("blocks", "block_size", rows.shape[1]))
    scale = check.scalar("scale", scale, least=TINY)
    (codes,) = results_of(partial(quantized, variant=None), fp8, x=rows, scale=scale)
    _put(codes.view(np.uint8), kv_cache, slot_mapping)


def _rows(kv_c: np.ndarray, k_pe: np.ndarray) -> np.ndarray:
    """Gives each token's row of the cache, which is its latent and then its rotary channels."""
    kv_c = check.array("kv_c", kv_c, ("T", "latent"), BF16)
    return np.hstack([kv_c, check.array("k_pe", k_pe, (len(kv_c), ROPE), BF16)])


def _put(rows: np.ndarray, kv_cache: np.ndarray, slot_mapping: np.ndarray) -> None:
    if not kv_cache.flags.writeable:
        raise ValueError("kv_cache must be writable")
    stored, places = checked_slots(slot_mapping, len(rows), kv_cache)
    kv_cache[places] = rows[stored]

"""The checks of arguments that all built-in kernels share. Nothing here reads a tensor's contents."""

from collections.abc import Sequence

import torch
from torch import Tensor

GROUP = 64  # columns of packed weights that share a scale
BLOCK = 128  # and the same of W8A8 operands
MX_BLOCK = 32
ROPE = 64  # the last channels of a row of MLA's cache
E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_BF16 = (torch.bfloat16,)

# A name stands for a size that is free.
_Shape = Sequence[int | str]


def _dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        found = f"E5M2 ({dtype})" if "e5m2" in str(dtype) else dtype
        raise ValueError(f"{name} is {found}, but must be {' or '.join(map(str, allowed))}")


def _tensor(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: _Shape, device: torch.device
) -> None:
    _dtype(name, tensor.dtype, dtypes)
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, which holds no data")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other operands are on {device}")
    if tensor.ndim != len(shape) or any(
        isinstance(size, int) and size != found for size, found in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(map(str, shape))}]")
    if tensor.numel() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but every dimension must be at least 1")


def _groups(k: int, group: int = GROUP) -> int:
    if k % group:
        raise ValueError(f"K is {k}, but must be a multiple of {group}")
    return k // group


def output(out: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gives `out` if it can hold the result, or a new tensor if it is None."""
    if out is None:
        return torch.empty(shape, dtype=dtype, device=device)
    _tensor("out", out, (dtype,), shape, device)
    if not out.is_contiguous():
        raise ValueError(f"out has strides {out.stride()}, but must be contiguous")
    return out


def encode(x: Tensor, dtype: torch.dtype) -> None:
    _dtype("dtype", dtype, E4M3)
    _tensor("x", x, _FLOATS, x.shape, x.device)


def decode(codes: Tensor) -> None:
    _tensor("codes", codes, E4M3, codes.shape, codes.device)


def prepack(weight: Tensor, dtype: torch.dtype, *, grouped: bool) -> None:
    _dtype("dtype", dtype, E4M3)
    _tensor("weight", weight, _BF16, ("N", "K"), weight.device)
    if grouped:
        _groups(weight.shape[1])


def gemm(x: Tensor, weight: Tensor, scale: Tensor, *, grouped: bool) -> None:
    _tensor("weight", weight, E4M3, ("N", "K"), weight.device)
    n, k = weight.shape
    _tensor("the activation", x, _BF16, ("M", k), weight.device)
    _tensor("scale", scale, (torch.float32,), (n, _groups(k)) if grouped else (n,), weight.device)


def quantize(x: Tensor, dtype: torch.dtype, *, grouped: bool = False) -> None:
    _dtype("dtype", dtype, E4M3)
    _tensor("x", x, _BF16, ("M", "K"), x.device)
    if grouped:
        _groups(x.shape[1], BLOCK)


def block_quantize(x: Tensor, multiple: int, global_scale: Tensor | None = None) -> None:
    _tensor("x", x, _BF16, ("M", "K"), x.device)
    _groups(x.shape[1], multiple)
    if global_scale is not None:
        _tensor("global_scale", global_scale, (torch.float32,), (1,), x.device)


def w8a8(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, blocked: bool) -> None:
    device = weight.device
    _tensor("weight", weight, E4M3, ("N", "K"), device)
    n, k = weight.shape
    _tensor("x", x, (weight.dtype,), ("M", k), device)
    along_k, rows = ([_groups(k, BLOCK)], -(-n // BLOCK)) if blocked else ([], n)
    _tensor("x_scale", x_scale, (torch.float32,), (len(x), *along_k), device)
    _tensor("weight_scale", weight_scale, (torch.float32,), (rows, *along_k), device)


def fp4_gemm(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, block: int, scales: torch.dtype
) -> None:
    device = weight.device
    _tensor("weight", weight, (torch.uint8,), ("N", "K/2"), device)
    _tensor("x", x, (torch.uint8,), ("M", weight.shape[1]), device)
    blocks = _groups(2 * weight.shape[1], block)
    _tensor("x_scale", x_scale, (scales,), (len(x), blocks), device)
    _tensor("weight_scale", weight_scale, (scales,), (len(weight), blocks), device)


def latent_tail(
    routed: Tensor, shared: Tensor, rms_weight: Tensor, up_weight: Tensor, up_scale: Tensor | None
) -> None:
    device = up_weight.device
    _tensor("up_weight", up_weight, _BF16 if up_scale is None else E4M3, ("N", "K"), device)
    n, k = up_weight.shape
    _tensor("routed", routed, _BF16, ("M", k), device)
    _tensor("shared", shared, _BF16, (len(routed), n), device)
    _tensor("rms_weight", rms_weight, _BF16, (k,), device)
    if up_scale is not None:
        _tensor("up_scale", up_scale, (torch.float32,), (n,), device)


def mla_gate(hidden: Tensor, gate_weight: Tensor, attention: Tensor) -> None:
    device = gate_weight.device
    _tensor("gate_weight", gate_weight, _BF16, ("N", "K"), device)
    n, k = gate_weight.shape
    _tensor("hidden", hidden, _BF16, ("M", k), device)
    _tensor("attention", attention, _BF16, (len(hidden), n), device)


def _latent_cache(kv_cache: Tensor, fp8: bool) -> None:
    _tensor("kv_cache", kv_cache, E4M3 if fp8 else _BF16, ("blocks", "block_size", "D"), kv_cache.device)
    if kv_cache.shape[2] <= ROPE:
        raise ValueError(
            f"kv_cache has {kv_cache.shape[2]} channels, but needs more than its {ROPE} rotary ones"
        )


def mla_store(kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *, fp8: bool) -> None:
    _latent_cache(kv_cache, fp8)
    _tensor("kv_c", kv_c, _BF16, ("T", kv_cache.shape[2] - ROPE), kv_cache.device)
    _tensor("k_pe", k_pe, _BF16, (len(kv_c), ROPE), kv_cache.device)
    _tensor("slot_mapping", slot_mapping, (torch.int64,), (len(kv_c),), kv_cache.device)


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    *,
    fp8: Sequence[str],
) -> None:
    """Checks the operands, of which those that `fp8` names must be E4M3."""
    _latent_cache(kv_cache, "kv_cache" in fp8)
    _tensor(
        "q", q, (kv_cache.dtype,) if "q" in fp8 else _BF16, ("T", "H", kv_cache.shape[2]), kv_cache.device
    )
    _requests(block_table, seq_lens, query_start, kv_cache.device)


def _caches(k_cache: Tensor, v_cache: Tensor) -> None:
    _tensor("k_cache", k_cache, E4M3, ("blocks", "block_size", "kv_heads", "D"), k_cache.device)
    _tensor("v_cache", v_cache, (k_cache.dtype,), k_cache.shape, k_cache.device)


def kv_store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor) -> None:
    _caches(k_cache, v_cache)
    _tensor("k", k, _FLOATS, ("T", *k_cache.shape[2:]), k_cache.device)
    _tensor("v", v, _FLOATS, k.shape, k_cache.device)
    _tensor("slot_mapping", slot_mapping, (torch.int64,), (len(k),), k_cache.device)


def kv_read(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor, query_start: Tensor
) -> None:
    _caches(k_cache, v_cache)
    device, (kv_heads, head_size) = k_cache.device, k_cache.shape[2:]
    _tensor("q", q, _FLOATS, ("T", "H", head_size), device)
    _heads(q.shape[1], kv_heads)
    _requests(block_table, seq_lens, query_start, device)


def _heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is no multiple of the {kv_heads} KV heads")


def _requests(block_table: Tensor, seq_lens: Tensor, query_start: Tensor, device: torch.device) -> None:
    _tensor("block_table", block_table, (torch.int32,), ("R", "max_blocks"), device)
    _tensor("seq_lens", seq_lens, (torch.int32,), (len(block_table),), device)
    _tensor("query_start", query_start, (torch.int32,), (len(block_table) + 1,), device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    causal: bool,
    window: int,
    sinks: Tensor,
) -> None:
    _tensor("q", q, (torch.bfloat16, torch.float16), ("T", "H", "D"), q.device)
    _tensor("k", k, (q.dtype,), ("N", "kv_heads", q.shape[2]), q.device)
    _tensor("v", v, (q.dtype,), (*k.shape[:2], "E"), q.device)
    _heads(q.shape[1], k.shape[1])
    _tensor("cu_seqlens_q", q_starts, (torch.int32,), ("R + 1",), q.device)
    _tensor("cu_seqlens_k", k_starts, (torch.int32,), q_starts.shape, q.device)
    _tensor("sinks", sinks, (torch.float32,), (q.shape[1],), q.device)
    if window < 0 or (window and not causal):
        raise ValueError(f"window must be 0 for none, or positive under a causal mask, not {window}")


def norm(x: Tensor, residual: Tensor | None, weight: Tensor) -> None:
    _tensor("x", x, _BF16, ("M", "K"), x.device)
    _tensor("weight", weight, _BF16, x.shape[1:], x.device)
    if residual is not None:
        _tensor("residual", residual, _BF16, x.shape, x.device)


def routing(logits: Tensor, dtype: torch.dtype, top_k: int, bias: Tensor | None = None) -> None:
    _tensor("logits", logits, (dtype,), ("M", "E"), logits.device)
    if bias is not None:
        _tensor("bias", bias, (torch.float32,), logits.shape[1:], logits.device)
    if not 1 <= top_k <= logits.shape[1]:
        raise ValueError(f"top_k is {top_k}, but must be from 1 to the {logits.shape[1]} experts")


def experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *biases: Tensor,
) -> None:
    device, packed = w2.device, (torch.uint8,)
    _tensor("w2", w2, packed, ("E", "K", "N/2"), device)
    count, k, n = len(w2), w2.shape[1], 2 * w2.shape[2]
    _tensor("x", x, (torch.bfloat16, torch.float16), ("M", k), device)
    _tensor("w1", w1, packed, (count, 2 * n, k // 2), device)
    _tensor("w1_scale", w1_scale, packed, (count, 2 * n, _groups(k, MX_BLOCK)), device)
    _tensor("w2_scale", w2_scale, packed, (count, k, _groups(n, MX_BLOCK)), device)
    _tensor("topk_ids", topk_ids, (torch.int32,), (len(x), "top_k"), device)
    _tensor("topk_weights", topk_weights, (torch.float32,), topk_ids.shape, device)
    for name, bias, width in zip(("w1_bias", "w2_bias"), biases, (2 * n, k), strict=False):
        _tensor(name, bias, (torch.float32,), (count, width), device)

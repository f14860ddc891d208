"""The four Kimi-K3 operations, as matrix-vector products: a program takes a few rows for one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import round_to_bf16, widen
from kernelproof.kernels._triton.launch import INTERPRETED, codes_argument, is_fnuz, launch

_ROWS, _COLUMNS = (64, 1024) if INTERPRETED else (4, 1024)


@triton.jit
def _token_and_rows(n: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    program, blocks = tl.program_id(0), tl.cdiv(n, ROWS)
    return (program // blocks).to(tl.int64), (program % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def _kda_input(
    hidden: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    padded: tl.tensor,
    K: tl.constexpr,
    FNUZ: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    token, row = _token_and_rows(padded, ROWS)
    sums = tl.zeros((ROWS, GROUPS), tl.float32)
    for start in range(0, K // 64, GROUPS):
        group = start + tl.arange(0, GROUPS)[None, :]
        column = group[:, :, None] * 64 + tl.arange(0, 64)[None, None, :]
        inside = (row[:, None] < n) & (group < K // 64)
        codes = tl.load(weight + row[:, None, None] * K + column, inside[:, :, None], 0.0)
        x = tl.load(hidden + token * K + column, column < K, 0.0).to(tl.float32)
        scales = tl.load(scale + row[:, None] * (K // 64) + group, inside, 0.0)
        sums += tl.sum(widen(codes, FNUZ) * x, axis=2) * scales
    result = tl.where(row < n, tl.sum(sums, axis=1), 0.0)
    tl.store(out + token * padded + row, result.to(tl.bfloat16), row < padded)


@triton.jit
def _latent_tail(
    routed: tl.tensor,
    shared: tl.tensor,
    rms_weight: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    FNUZ: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, row = _token_and_rows(n, ROWS)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, K, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(routed + token * K + column, column < K, 0.0).to(tl.float32)
        squares += x * x
    inverse_rms = tl.rsqrt(tl.sum(squares) / K + epsilon)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(routed + token * K + column, column < K, 0.0).to(tl.float32)
        gain = tl.load(rms_weight + column, column < K, 0.0).to(tl.float32)
        values = tl.load(weight + row[:, None] * K + column, (row[:, None] < n) & (column < K), 0.0)
        sums += widen(values, FNUZ) * round_to_bf16(x * inverse_rms * gain)
    projected = tl.sum(sums, axis=1)
    if scale is not None:
        projected *= tl.load(scale + row, row < n)
    result = round_to_bf16(projected) + tl.load(shared + token * n + row, row < n).to(tl.float32)
    tl.store(out + token * n + row, result.to(tl.bfloat16), row < n)


@triton.jit
def _mla_gate(
    hidden: tl.tensor,
    weight: tl.tensor,
    attention: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, row = _token_and_rows(n, ROWS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(weight + row[:, None] * K + column, (row[:, None] < n) & (column < K), 0.0)
        sums += values.to(tl.float32) * tl.load(hidden + token * K + column, column < K, 0.0).to(tl.float32)
    logit = round_to_bf16(tl.sum(sums, axis=1))
    decay = tl.exp(-tl.abs(logit))
    gate = round_to_bf16(tl.where(logit >= 0, 1.0, decay) / (1 + decay))
    result = gate * tl.load(attention + token * n + row, row < n).to(tl.float32)
    tl.store(out + token * n + row, result.to(tl.bfloat16), row < n)


def kda_input(hidden: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.gemm(hidden, weight, scale, grouped=True)
    n, k = weight.shape
    padded = n + -n % 16
    out = _validate.output(out, (len(hidden), padded), torch.bfloat16, hidden.device)
    operands = (tensor.contiguous() for tensor in (hidden, codes_argument(weight), scale))
    programs = len(hidden) * triton.cdiv(padded, _ROWS)
    launch(_kda_input, programs, *operands, out, n, padded, k, is_fnuz(weight), _ROWS, _COLUMNS // 64)
    return out


def latent_tail_bf16(
    routed: Tensor,
    shared: Tensor,
    rms_weight: Tensor,
    up_weight: Tensor,
    epsilon: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    return _tail(routed, shared, rms_weight, up_weight, None, epsilon, out)


def latent_tail_fp8(
    routed: Tensor,
    shared: Tensor,
    rms_weight: Tensor,
    up_weight: Tensor,
    up_scale: Tensor,
    epsilon: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    return _tail(routed, shared, rms_weight, up_weight, up_scale, epsilon, out)


def _tail(
    routed: Tensor,
    shared: Tensor,
    rms_weight: Tensor,
    up_weight: Tensor,
    up_scale: Tensor | None,
    epsilon: float,
    out: Tensor | None,
) -> Tensor:
    _validate.latent_tail(routed, shared, rms_weight, up_weight, up_scale)
    out = _validate.output(out, shared.shape, torch.bfloat16, shared.device)
    n, k = up_weight.shape
    operands = (tensor.contiguous() for tensor in (routed, shared, rms_weight, codes_argument(up_weight)))
    scale = None if up_scale is None else up_scale.contiguous()
    programs = len(routed) * triton.cdiv(n, _ROWS)
    launch(
        _latent_tail,
        programs,
        *operands,
        scale,
        out,
        float(epsilon),
        n,
        k,
        is_fnuz(up_weight),
        _ROWS,
        _COLUMNS,
    )
    return out


def mla_gate(hidden: Tensor, gate_weight: Tensor, attention: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.mla_gate(hidden, gate_weight, attention)
    out = _validate.output(out, attention.shape, torch.bfloat16, attention.device)
    n, k = gate_weight.shape
    operands = (tensor.contiguous() for tensor in (hidden, gate_weight, attention))
    launch(_mla_gate, len(hidden) * triton.cdiv(n, _ROWS), *operands, out, n, k, _ROWS, _COLUMNS)
    return out

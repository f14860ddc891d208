"""Slow, plainly right twins of the oracles: one element at a time, in exact rational arithmetic.

They share no code with `kernelproof.oracles`. NumPy only carries their operands and results, and every
value put into an array is already exact in its dtype. The twins of sums take finite operands only, and give
+0 for a sum that is exactly zero.
"""

import math
from collections import defaultdict
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import mpmath
import numpy as np
from ml_dtypes import bfloat16

PRECISION = 2000  # bits; more than the whole span of a product of float32 values


class Grid(NamedTuple):
    """The finite values of a binary floating-point format."""

    fraction_bits: int
    min_exponent: int
    largest: float


BF16 = Grid(7, -126, (2 - 2.0**-7) * 2.0**127)
F32 = Grid(23, -126, (2 - 2.0**-23) * 2.0**127)
FP8 = {"e4m3": Grid(3, -6, 448.0), "e4m3fnuz": Grid(3, -7, 240.0)}


def exact(value):
    return Fraction(float(value))


def nearest(value, grid):
    """A Fraction rounded to nearest, ties to even, as a float. Overflow gives an infinity."""
    if value == 0:
        return 0.0
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    if Fraction(2) ** exponent > size:
        exponent -= 1
    step = Fraction(2) ** (max(exponent, grid.min_exponent) - grid.fraction_bits)
    rounded = round(size / step) * step
    result = math.inf if rounded > grid.largest else float(rounded)
    return -result if value < 0 else result


def _fraction(value):
    mantissa, exponent = abs(value).man_exp
    return int(mpmath.sign(value)) * int(mantissa) * Fraction(2) ** int(exponent)


def _mpf(value):
    return mpmath.mpf(value.numerator) / value.denominator


def _f32(value):
    return nearest(exact(value), F32)


def _array(values, dtype):
    with np.errstate(all="ignore"):
        return np.array(values, np.float64).astype(dtype)


def _product(a, b, grid):
    """The rounded product of two floats. Zeros, infinities and NaN follow IEEE 754."""
    if a == 0 or b == 0 or not (math.isfinite(a) and math.isfinite(b)):
        return a * b
    return nearest(exact(a) * exact(b), grid)


def _quotient(a, b):
    """The float32 quotient of two floats, `b` finite and not zero."""
    if a == 0 or not math.isfinite(a):
        return a / b
    return nearest(exact(a) / exact(b), F32)


def _nan_code(fmt):
    return 0x80 if fmt == "e4m3fnuz" else 0x7F


def decode(code, fmt="e4m3"):
    code = int(code)
    if _nan_code(fmt) in (code, code & 0x7F):
        return math.nan
    field, fraction = (code >> 3) & 15, code & 7
    significand = fraction / 8 if field == 0 else 1 + fraction / 8
    size = significand * 2.0 ** (FP8[fmt].min_exponent + max(field - 1, 0))
    return -size if code & 0x80 else size


@cache
def _codes_by_size(fmt):
    return {decode(code, fmt): code for code in range(128) if code != _nan_code(fmt)}


def encode(value, fmt="e4m3"):
    """The saturating code of a float."""
    if math.isnan(value):
        return _nan_code(fmt)
    size = nearest(exact(min(abs(value), FP8[fmt].largest)), FP8[fmt])
    code = _codes_by_size(fmt)[size]
    negative = math.copysign(1, value) < 0 and not (code == 0 and fmt == "e4m3fnuz")
    return code + 0x80 * negative


def _prepack(weight, group, fmt, largest=None):
    largest = largest or FP8[fmt].largest
    rows, columns = weight.shape
    codes = np.zeros(weight.shape, np.uint8)
    scales = np.zeros((rows, columns // group), np.float32)
    for n, g in np.ndindex(scales.shape):
        members = range(g * group, (g + 1) * group)
        amax = max(abs(float(weight[n, k])) for k in members)
        scales[n, g] = scale = _quotient(amax, largest) if amax > 0 else 1.0
        for k in members:
            codes[n, k] = encode(max(min(_quotient(float(weight[n, k]), scale), largest), -largest), fmt)
    return codes, scales


def prepack_row(weight, fmt="e4m3"):
    codes, scales = _prepack(weight, weight.shape[1], fmt)
    return codes, scales[:, 0]


def prepack_group64(weight, fmt="e4m3"):
    return _prepack(weight, 64, fmt)


def quantize_token(x, fmt="e4m3", largest=None):
    codes, scales = _prepack(x, x.shape[1], fmt, largest)
    return codes, scales[:, 0]


def quantize_group128(x, fmt="e4m3", largest=None):
    return _prepack(x, 128, fmt, largest)


def quantize_tensor(x, fmt="e4m3", largest=None):
    codes, scale = quantize_token(x.reshape(1, -1), fmt, largest)
    return codes.reshape(x.shape), scale


def _rows(matrix):
    return [[exact(value) for value in row] for row in matrix]


def _dequant(codes, scale, fmt):
    scale = scale.reshape(len(codes), -1)
    group = codes.shape[1] // scale.shape[1]
    return [
        [exact(decode(code, fmt)) * exact(scale[n, k // group]) for k, code in enumerate(row)]
        for n, row in enumerate(codes)
    ]


def _dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def _project(x, weight_rows):
    """`bf16(x · weightᵀ)`."""
    return _array([[nearest(_dot(row, w), BF16) for w in weight_rows] for row in _rows(x)], bfloat16)


def gemm_row(x, weight, scale, fmt="e4m3"):
    return _project(x, _dequant(weight, scale, fmt))


gemm_group64 = gemm_row  # the shape of `scale` tells the groups


def gemm_w8a8(x, weight, x_scale, weight_scale, fmt="e4m3"):
    tokens, rows = _dequant(x, x_scale, fmt), _dequant(weight, weight_scale, fmt)
    return _array([[nearest(_dot(token, row), BF16) for row in rows] for token in tokens], bfloat16)


def gemm_w8a8_block(x, weight, x_scale, weight_scale, fmt="e4m3"):
    return gemm_w8a8(x, weight, x_scale, weight_scale[np.arange(len(weight)) // 128], fmt)


def kda_input(hidden, weight, scale, fmt="e4m3"):
    rows = _dequant(weight, scale, fmt)
    while len(rows) % 16:
        rows.append([0] * weight.shape[1])
    return _project(hidden, rows)


def _rsqrt(value):
    """Exact where the root is rational, which is the only way for a product with it to be a tie."""
    root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
    if root * root == value:
        return 1 / root
    with mpmath.workprec(PRECISION):
        return _fraction(1 / mpmath.sqrt(_mpf(value)))


def rms_norm(routed, rms_weight, epsilon):
    """The tail's `h`."""
    h = []
    for row in _rows(routed):
        factor = _rsqrt(_dot(row, row) / len(row) + exact(_f32(epsilon)))
        h.append([nearest(x * exact(w) * factor, BF16) for x, w in zip(row, rms_weight, strict=True)])
    return _array(h, bfloat16)


def _tail(routed, shared, rms_weight, up_rows, epsilon):
    p = _project(rms_norm(routed, rms_weight, epsilon), up_rows)
    sums = [
        float(a) + float(b) if math.isinf(a) or a == b == 0 else nearest(exact(a) + exact(b), BF16)
        for a, b in zip(p.flat, shared.flat, strict=True)
    ]
    return _array(sums, bfloat16).reshape(p.shape)


def latent_tail_bf16(routed, shared, rms_weight, up_weight, epsilon):
    return _tail(routed, shared, rms_weight, _rows(up_weight), epsilon)


def latent_tail_fp8(routed, shared, rms_weight, up_weight, up_scale, epsilon, fmt="e4m3"):
    return _tail(routed, shared, rms_weight, _dequant(up_weight, up_scale, fmt), epsilon)


def sigmoid(logit):
    """The sigmoid of a float, as a Fraction good to 200 bits.

    Past ±200 it is taken at ±200, where it is already within 2^-288 of its limit.
    """
    with mpmath.workprec(200):
        return _fraction(1 / (1 + mpmath.exp(-max(-200.0, min(logit, 200.0)))))


def mla_gate(hidden, gate_weight, attention):
    logits = _project(hidden, _rows(gate_weight))
    products = [
        _product(nearest(sigmoid(float(logit)), BF16), float(a), BF16)
        for logit, a in zip(logits.flat, attention.flat, strict=True)
    ]
    return _array(products, bfloat16).reshape(logits.shape)


def _store(values, cache, slot_mapping, scaled, fmt):
    for token, head, d in np.ndindex(values.shape):
        if slot_mapping[token] != -1:
            block, offset = divmod(int(slot_mapping[token]), cache.shape[1])
            cache[block, offset, head, d] = encode(scaled(float(values[token, head, d])), fmt)


def kv_store(k, v, k_cache, v_cache, slot_mapping, k_scale, v_scale, fmt="e4m3"):
    _store(k, k_cache, slot_mapping, lambda x: _quotient(x, _f32(k_scale)), fmt)
    _store(v, v_cache, slot_mapping, lambda x: _quotient(x, _f32(v_scale)), fmt)


def kv_store_reciprocal(k, v, k_cache, v_cache, slot_mapping, k_scale, v_scale, fmt="e4m3"):
    _store(k, k_cache, slot_mapping, lambda x: _product(x, _quotient(1.0, _f32(k_scale)), F32), fmt)
    _store(v, v_cache, slot_mapping, lambda x: _product(x, _quotient(1.0, _f32(v_scale)), F32), fmt)


@cache
def _exp(value):
    with mpmath.workprec(PRECISION):
        return mpmath.exp(_mpf(value))  # mpmath's exponents are unbounded, so this never underflows


def _compare_mean(logits, values, level):
    """The sign of `softmax(logits) · values − level`.

    Equal logits are gathered exactly. Exponentials of distinct rationals are linearly independent over the
    rationals (Lindemann–Weierstrass), so the difference is zero only if every gathered coefficient is.
    """
    coefficients = defaultdict(Fraction)
    for logit, value in zip(logits, values, strict=True):
        coefficients[logit] += value - level
    top = max(logits)
    with mpmath.workprec(PRECISION):
        terms = [_mpf(c) * _exp(logit - top) for logit, c in coefficients.items() if c]
        total = mpmath.fsum(terms)
        assert abs(total) >= mpmath.ldexp(mpmath.fsum(terms, absolute=True), 400 - PRECISION), "undecided"
        return int(mpmath.sign(total))


def softmax_mean(logits, values, grid):
    """`softmax(logits) · values`, rounded once."""
    sign = _compare_mean(logits, values, 0)
    if sign == 0:
        return 0.0
    with mpmath.workprec(PRECISION):
        weights = [_exp(logit - max(logits)) for logit in logits]
        mean = mpmath.fdot(weights, map(_mpf, values)) / mpmath.fsum(weights)
        if abs(mean) < mpmath.ldexp(1, -200):
            return math.copysign(0.0, sign)
        estimate = _fraction(mean)
    slack = abs(estimate) / 2**100
    low, high = nearest(estimate - slack, grid), nearest(estimate + slack, grid)
    if low == high:
        return low
    boundary = sum(sign * Fraction(2) ** 128 if math.isinf(end) else exact(end) for end in (low, high)) / 2
    return {-1: low, 0: nearest(boundary, grid), 1: high}[_compare_mean(logits, values, boundary)]


def kv_read(
    q, k_cache, v_cache, block_table, seq_lens, query_start, softmax_scale, k_scale, v_scale, fmt="e4m3"
):
    _, block_size, kv_heads, _ = k_cache.shape
    heads = q.shape[1]
    grid = F32 if q.dtype == np.float32 else BF16

    def read(cache, scale, request, position, head):
        block = block_table[request, position // block_size]
        codes = cache[block, position % block_size, head // (heads // kv_heads)]
        return [exact(decode(code, fmt)) * exact(_f32(scale)) for code in codes]

    result = np.zeros(q.shape)
    for request, length in enumerate(seq_lens):
        rows = range(query_start[request], query_start[request + 1])
        for i, row in enumerate(rows):
            seen = range(length - len(rows) + i + 1)
            for head, query in enumerate(_rows(q[row])):
                keys = [read(k_cache, k_scale, request, position, head) for position in seen]
                values = [read(v_cache, v_scale, request, position, head) for position in seen]
                logits = [_dot(query, key) * exact(_f32(softmax_scale)) for key in keys]
                result[row, head] = [
                    softmax_mean(logits, column, grid) for column in zip(*values, strict=True)
                ]
    return _array(result, q.dtype)

"""Operands for the oracles' tests, and the bit-for-bit comparison with a twin."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from kernelproof import oracles
from support import twins

FORMATS = ["e4m3", "e4m3fnuz"]
BF16_MAX = twins.BF16.largest

formats = st.sampled_from(FORMATS)
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)

# The significant bits and the range of exponents of each kind of value. Few bits make ties common.
KINDS = {
    "ordinary": (24, -4, 2),
    "few bits": (2, -5, 4),
    "spread": (24, -45, 45),
    "tiny": (24, -75, -60),
    "subnormal": (24, -136, -122),
    "huge": (24, 118, 127),
    "anything": (24, -136, 127),
}
kinds = st.sampled_from(["ordinary", "few bits", *KINDS])


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def bf16(values):
    return np.array(values, np.float64).astype(bfloat16)


def f32(values):
    return np.array(values, np.float32)


def fp8(values, fmt="e4m3"):
    return np.vectorize(lambda value: twins.encode(float(value), fmt), otypes=[np.uint8])(values)


def floats(rng, shape, kind="ordinary", dtype=bfloat16):
    """Finite values of both signs, some of them zero."""
    bits, low, high = KINDS[kind]
    significands = rng.integers(1 << (bits - 1), 1 << bits, shape) / (1 << (bits - 1))
    values = np.ldexp(significands, rng.integers(low, high + 1, shape))
    values *= rng.choice([-1.0, 1.0, -0.0, 0.0], shape, p=[0.46, 0.46, 0.04, 0.04])
    largest = 65504.0 if dtype == np.float16 else BF16_MAX
    return values.clip(-largest, largest).astype(dtype)


def codes(rng, shape, fmt="e4m3", kind="ordinary"):
    """Any code but NaN."""
    if kind == "few bits":
        return rng.choice(fp8([0, 0.5, -0.5, 1, -1, 1.5, 2, -3], fmt), shape)
    finite = [code for code in range(256) if not np.isnan(twins.decode(code, fmt))]
    return rng.choice(np.array(finite, np.uint8), shape)


def scales(rng, shape, kind="ordinary"):
    return np.abs(floats(rng, shape, kind, np.float32))


def strided(array):
    """The same values, in a view that is transposed, reversed and has gaps."""
    buffer = np.ones([2 * size + 1 for size in reversed(array.shape)], array.dtype)
    view = buffer.T[(slice(-2, None, -2),) * array.ndim]
    view[...] = array
    return view


def assert_same_bits(got, wanted):
    """Signs of zero count. Any NaN matches any NaN."""
    if isinstance(wanted, tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same_bits(*pair)
        return
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        pytest.fail(f"got {got.dtype} {got.shape}, wanted {wanted.dtype} {wanted.shape}")
    unsigned = f"u{got.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (got.view(unsigned) != wanted.view(unsigned)) & ~(np.isnan(got) & np.isnan(wanted))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        pytest.fail(f"{wrong.sum()} differ; {at} is {float(got[at])!r}, not {float(wanted[at])!r}")


def held_to_twin(name, *operands, **options):
    """An oracle's result, which is its twin's both on these operands and on strided copies.

    The oracle sees read-only arrays, so a write to an operand raises.
    """
    wanted = getattr(twins, name)(*operands, **options)
    for layout in (np.copy, strided):
        copies = [layout(x) if isinstance(x, np.ndarray) else x for x in operands]
        for copy in copies:
            if isinstance(copy, np.ndarray):
                copy.flags.writeable = False
        got = getattr(oracles, name)(*copies, **options)
        assert_same_bits(got, wanted)
    return got

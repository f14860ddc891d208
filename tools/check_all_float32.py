"""Checks `encode` against ml_dtypes' casts on all 2^32 float32 patterns, in each format, saturating and not.

    python tools/check_all_float32.py

It takes a few minutes on one core, and exits with status 1 if any code differs. Any NaN matches any NaN.
"""

import argparse
import sys
import time
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from kernelproof.oracles import encode

DTYPES = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
CHUNK = 1 << 18


def patterns(stride: int) -> Iterator[np.ndarray]:
    for start in range(0, 1 << 32, CHUNK * stride):
        yield np.arange(start, min(start + CHUNK * stride, 1 << 32), stride).astype(np.uint32)


def reference(x: np.ndarray, dtype: np.dtype, saturate: bool) -> np.ndarray:
    """Gives the codes of ml_dtypes. Its cast does not saturate, so values are clamped before it."""
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        return (np.clip(x, -largest, largest) if saturate else x).astype(dtype).view(np.uint8)


def check(fmt: str, saturate: bool, stride: int) -> bool:
    """Prints the counts and the first mismatch, and says whether all codes match."""
    dtype, label = DTYPES[fmt], f"{fmt:8} saturate={saturate!s:5}"
    checked = mismatches = 0
    started = time.perf_counter()
    for chunk in patterns(stride):
        x = chunk.view(np.float32)
        got, wanted = encode(x, fmt, saturate), reference(x, dtype, saturate)
        wrong = np.flatnonzero(got != wanted)
        wrong = wrong[~(np.isnan(got[wrong].view(dtype)) & np.isnan(wanted[wrong].view(dtype)))]
        if len(wrong) and not mismatches:
            i = wrong[0]
            print(f"{label} {x[i]} ({chunk[i]:#010x}) gives {got[i]:#04x}, not {wanted[i]:#04x}")
        checked += len(chunk)
        mismatches += len(wrong)
    seconds = time.perf_counter() - started
    print(f"{label} {checked:,} patterns, {mismatches:,} mismatches, {seconds:.0f} s", flush=True)
    return mismatches == 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stride", type=int, default=1, metavar="N", help="check only every Nth pattern")
    stride = parser.parse_args(argv).stride
    if stride < 1:
        parser.error(f"--stride must be at least 1, not {stride}")
    matches = [check(fmt, saturate, stride) for fmt in DTYPES for saturate in (True, False)]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The golden vectors, against a codec that is not ours."""

import hashlib
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

from kernelproof._vectors import vectors
from support.running import kernelproof

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
}
HEAD, *LINES = vectors().splitlines()


def test_every_vector_agrees_with_ml_dtypes():
    for action, fmt, given, wanted, kind in map(str.split, LINES):
        if action == "decode":
            got = np.uint8(int(given, 16)).view(DTYPES[fmt]).astype("f4")
        else:
            value, largest = np.uint32(int(given, 16)).view("f4"), float(ml_dtypes.finfo(DTYPES[fmt]).max)
            with np.errstate(all="ignore"):
                got = (value if action == "encode" else np.clip(value, -largest, largest)).astype(DTYPES[fmt])
        assert np.isnan(got) == (kind == "nan")
        assert kind == "nan" or got.view(f"u{got.itemsize}") == int(wanted, 16)


def test_every_code_and_every_tie_is_there():
    assert HEAD.split() == ["kernelproof-vectors", "1", str(len(LINES))]
    rows = [line.split() for line in LINES]
    for fmt, dtype in DTYPES.items():
        values = np.arange(256, dtype="u1").view(dtype).astype("f4")
        ordered = np.unique(values[np.isfinite(values)])
        ties = {f"{bits:08x}" for bits in ((ordered[:-1] + ordered[1:]) / 2).view("u4")}
        assert Counter(row[0] for row in rows if row[1] == fmt)["decode"] == 256
        for action in ("encode", "encode-saturating"):
            inputs = {row[2] for row in rows if row[:2] == [action, fmt]}
            assert inputs >= ties | {"80000000", "7f800000", "ff800000", "7fc00000", "00000001"}


def test_the_lines_of_version_1_still_stand():
    head, *lines = Path(__file__).with_name("vectors-1.txt").read_text().splitlines()
    assert head == f"kernelproof-vectors 1 {len(lines)}" and set(lines) <= set(LINES)


def test_version_1_is_byte_for_byte_what_was_released():
    released = "c2d4e48e14e2abea4bf644fd3b883dcfe69d1cf74cdeedd19c23bd7c73b8e303"
    assert hashlib.sha256(vectors().encode()).hexdigest() == released


def test_only_vectors_are_replaced_unasked(tmp_path):
    (path := tmp_path / "out.txt").write_text("my notes")
    assert kernelproof("vectors", path, cwd=tmp_path).returncode == 2 and path.read_text() == "my notes"
    for more in (["--force"], []):
        assert kernelproof("vectors", path, *more, cwd=tmp_path).returncode == 0
        assert path.read_text() == vectors()

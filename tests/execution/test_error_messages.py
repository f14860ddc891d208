"""An `error` says what went wrong."""

import pytest
import triton
import triton.language as tl

from support.running import messages, run_here


@triton.jit
def _misused(x):
    tl.store(x, tl.sum(tl.arange(0, 3)))


@triton.jit
def _misused_inside(x):
    _misused(x)


@pytest.mark.parametrize("function", [_misused, _misused_inside])
def test_a_compilation_error_gives_its_cause_once_and_not_only_its_place(function):
    result = run_here(
        "e4m3_decode", lambda codes: function[(1,)](codes), case="bank-01-size37x203-seed0", device="gfx950"
    )
    assert result.verdict == "error" and messages(result).count("must be a power of 2") == 1

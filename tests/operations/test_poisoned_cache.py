"""A NaN code in a slot that the KV read reads must reach its result."""

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import failing_cases, run_here, small_contract


def hiding(position, codes, instead=0):
    def kernel(*operands):
        operands, cache = list(operands), operands[position]
        raw = cache.view(torch.uint8)
        operands[position] = raw.masked_fill(sum(raw == code for code in codes) > 0, instead).view(
            cache.dtype
        )
        return _torch.kv_read(*operands)

    return kernel


def hiding_in_decode(*operands):
    return (hiding(2, [0x7F, 0xFF]) if len(operands[0]) == len(operands[4]) else _torch.kv_read)(*operands)


@pytest.mark.parametrize(
    ("contract", "kernel"),
    [
        ("kv_read", hiding(1, [0x7F, 0xFF])),
        ("kv_read", hiding(2, [0x7F, 0xFF], 0x7E)),
        ("kv_read", hiding(1, [0xFF])),
        ("kv_read", hiding(2, [0xFF])),
        ("kv_read_fnuz", hiding(2, [0x80])),
        ("kv_read", lambda *operands: _torch.kv_read(*operands).nan_to_num()),
        ("kv_read", hiding_in_decode),
    ],
)
def test_a_kernel_that_hides_it_fails(contract, kernel):
    assert failing_cases(contract, kernel, "probe-nan-in-a-*", first_only=True)


def test_it_may_not_spread_to_other_requests():
    def kernel(*operands):
        out = _torch.kv_read(*operands)
        return out + 0 * out.sum()

    assert failing_cases("kv_read", kernel, "probe-nan-in-a-*", first_only=True)


def test_a_contract_may_waive_it(tmp_path):
    kernel = hiding(2, [0x7F, 0xFF])
    assert run_here(small_contract(tmp_path, "kv_read"), kernel).verdict == "fail"
    assert run_here(small_contract(tmp_path, "kv_read", "propagates_nan = false"), kernel).verdict == "pass"
    with pytest.raises(InputError, match="propagates_nan: gemm_row reads no cache"):
        load_contract(small_contract(tmp_path, "gemm_row", "propagates_nan = false"))

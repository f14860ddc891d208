"""The FP4 GEMMs on checkpoints in FP4, and what their contracts say of a NaN scale."""

import re

import numpy as np
import pytest
import torch

from kernelproof._schema.load import load_contract
from kernelproof.fixtures._bank import Draw
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from support.checkpoints import FP4_LAYOUTS, llama, projections_in_fp4, save_sharded
from support.running import failing_cases, run_here, small_contract


@pytest.mark.parametrize("layout", FP4_LAYOUTS)
def test_weights_that_were_fp4_keep_their_codes_and_scales(tmp_path, layout):
    codes_end, scales_end, global_end = FP4_LAYOUTS[layout]
    stored, _ = projections_in_fp4(llama(layers=1, hidden=96), layout)
    bank = open_bank(save_sharded(tmp_path, stored, {}))
    contract = load_contract("gemm_nvfp4" if global_end else "gemm_mxfp4")
    shape = contract.operation.shape(m=3, n=5, k=64)
    operands = contract.operation.from_bank(bank, Draw(1, 0), shape, contract.numerics)
    module, top = re.match(r"(.*)\.weight\[(\d+):", operands.provenance.weights).groups()
    rows, given = slice(int(top), int(top) + 5), operands.arguments
    assert np.array_equal(given["weight"], stored[module + codes_end][rows].reshape(5, -1)[:, :32])
    assert (
        given["weight_scale"].tobytes()
        == stored[module + scales_end][rows, : 4 if global_end else 2].tobytes()
    )
    # With its global scale, the product is near that of the values which the codes stand for.
    x = bank.matrix(Draw(1, 0), 5, 64).activations(3, Draw(1, 0).rng(1)).astype(float)
    result = contract.operation.expect(given, contract.numerics).outputs[0].value.astype(float)
    meant = x @ operands.original.astype(float).T
    assert np.linalg.norm(result - meant) < 0.3 * np.linalg.norm(meant)


def test_a_nan_scale_may_give_infinity_but_no_number_unless_the_contract_says_so(tmp_path):
    def giving(value):
        return lambda *operands: _torch.gemm_mxfp4(*operands).nan_to_num(value)

    contract = small_contract(tmp_path, "gemm_mxfp4")
    assert not failing_cases(contract, giving(torch.inf), "probe-nan-scales-*")
    assert failing_cases(contract, giving(3e38), "probe-nan-scales-*")
    assert (
        run_here(small_contract(tmp_path, "gemm_mxfp4", "propagates_nan = false"), giving(0)).verdict
        == "pass"
    )


def test_the_torch_kernels_refuse_the_scales_of_the_other_format():
    codes, scales = torch.zeros((2, 32), dtype=torch.uint8), torch.zeros((2, 4), dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"x_scale has shape \[2, 4\], but must be \[2, 2\]"):
        _torch.gemm_mxfp4(codes, codes, scales, scales)
    with pytest.raises(ValueError, match=r"x_scale is torch\.uint8, but must be torch\.float8_e4m3fn"):
        _torch.gemm_nvfp4(codes, codes, scales, scales, 1.0)

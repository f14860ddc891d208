"""AITER's MXFP4 GEMMs: their layouts, and a choice of each kind."""

import numpy as np
import pytest
import torch

from kernelproof._execution.backends import in_this_process
from kernelproof._running.cases import plan
from kernelproof._running.notices import notices_of
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._schema.choices import matching_choices
from kernelproof._schema.load import load_contract
from kernelproof.kernels._aiter.shuffles import shuffled_scales
from kernelproof.oracles._layouts import SWIZZLES, offsets
from support.running import checks, failing_cases, small_contract

pytestmark = pytest.mark.usefixtures("aiter")
ASSEMBLY = "gfx950-f4gemm_bf16_per1x32Fp4_BpreShuffle"


def test_scales_lie_where_the_swizzle_says():
    scales = np.random.default_rng(0).integers(256, size=(45, 11), dtype=np.uint8)
    shuffled = shuffled_scales(torch.from_numpy(scales)).numpy().ravel()
    assert np.array_equal(shuffled[offsets(SWIZZLES["aiter"], 45, 11)], scales)


def test_the_assembly_takes_ragged_sizes_once_they_are_padded():
    assert not failing_cases("gemm_mxfp4", "aiter-asm", "probe-every-code-m33-n259-k416-*")


def test_splits_by_atomics_need_their_variant(tmp_path):
    def failed_checks(parent):
        keys, case = f'choice = "{ASSEMBLY}_256x256-split2"', "probe-every-code-m3-n256-k512-seed0"
        contract = load_contract(small_contract(tmp_path, parent, keys, "{ m = 3, n = 256, k = 512 }"))
        with Runner(Options("synthetic", case=case), in_this_process({"aiter-asm": "aiter-asm"})) as runner:
            return checks(*runner.run(contract, ["aiter-asm"]))

    # The binary also reads past its scales, which is on record.
    assert failed_checks("gemm_mxfp4_bf16_splits") == {"memory"}
    assert failed_checks("gemm_mxfp4") == {"memory", "envelope"}


@pytest.mark.parametrize("form", ["plain", "scales", "weights"])
def test_each_form_in_triton_reads_its_layout(form):
    name = matching_choices(f"gemm_mxfp4@gfx950-{form}-32x64x*-split1-*")[0]
    assert not failing_cases(name, "aiter-triton", "probe-every-code-*")


def test_a_choice_at_whole_tiles_is_not_said_to_mend_a_failure_at_ragged_ones():
    contract = load_contract(matching_choices("gemm_mxfp4@gfx950-plain-32x64x*-split1-*")[0])
    options, kernels = Options("synthetic", case=plan(contract, 1, 0)[0].id), {"aiter-triton": "aiter-triton"}
    with Runner(options, in_this_process(kernels)) as runner:
        (result,) = runner.run(contract, list(kernels))
    assert result.verdict == "pass"
    assert not any("now passes" in each for each in notices_of(contract, result, Options()))
    assert any("now passes" in each for each in notices_of(load_contract("gemm_mxfp4"), result, Options()))

"""AITER's Triton norms, in the emulator."""

import pytest

from support.running import failing_cases

pytestmark = pytest.mark.usefixtures("aiter")


@pytest.mark.parametrize(
    "contract",
    [
        "rms_norm@gfx950-padded",
        "add_rms_norm_fp8_token_fnuz@gfx942-persistent",
        "rms_norm_fp8_group128@gfx950-1-wave",
        "add_rms_norm_mxfp4@gfx950-masked",
    ],
)
def test_each_kind_passes_beside_ties(contract):
    assert not failing_cases(contract, "aiter-triton", "probe-beside-ties-m3-*")

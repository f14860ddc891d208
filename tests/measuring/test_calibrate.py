import tomllib
from dataclasses import replace

import pytest

from kernelproof._execution.messages import Environment
from kernelproof._measuring.calibrate import LENGTHS, MARGIN, Measurement
from kernelproof._running.runner import _uncalibrated
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import kernelproof, run_here, small_contract


def test_the_fit_recovers_a_model_with_its_margin():
    model = Measurement({k: (2 * k**0.5 + 0.05 * k) / MARGIN for k in LENGTHS}).fit()
    assert (model.rounding, model.truncation) == pytest.approx((2, 0.05), rel=0.05)


def test_a_contract_names_what_was_measured_and_its_envelope_narrows(tmp_path):
    done = kernelproof(
        "calibrate", "--bank", "synthetic", "--device", "cpu", "--out", "here.toml", cwd=tmp_path
    )
    assert done.returncode == 0 and "OUTSIDE" not in done.stdout
    assert tomllib.loads((tmp_path / "here.toml").read_text())["architecture"] == "cpu"
    pinned = []
    for name in ("float32", "here.toml:float32-chain"):
        keys = f'[implementation]\naccumulator = "{name}"'
        result = run_here(
            small_contract(tmp_path, "gemm_row", keys, "{ m = 8, n = 64, k = 4096 }"), _torch.gemm_row
        )
        assert result.verdict == "pass"
        pinned.append(result.worst("envelope")["pinned"].value)
    assert pinned[0] < pinned[1]


@pytest.mark.parametrize(
    ("accumulator", "architecture", "noticed"),
    [
        ("float32", "gfx950", True),
        ("float32", "sm_90", False),
        ("float32", None, False),
        ("sm_90:bf16-dot", "sm_90", False),
        ("sm_90:bf16-dot", "gfx942", True),
    ],
)
def test_an_uncalibrated_architecture_is_named(tmp_path, accumulator, architecture, noticed):
    path = small_contract(tmp_path, "gemm_row", f'[implementation]\naccumulator = "{accumulator}"')
    result = replace(
        run_here(path, _torch.gemm_row), environment=Environment("cuda:0", "GPU", architecture, {})
    )
    notice = _uncalibrated(load_contract(path), result)
    assert notice.startswith(f"{architecture} is uncalibrated") if noticed else notice is None

import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._measuring import calibrate
from kernelproof._measuring.calibrate import LENGTHS, MARGIN, Measurement
from kernelproof._model.environment import Environment
from kernelproof._running.notices import _uncalibrated
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _accumulators, _torch
from kernelproof.kernels._accumulators.hopper import run_sums
from kernelproof.oracles._envelope import ACCUMULATORS
from support.running import kernelproof, run_here, small_contract


def test_the_fit_recovers_a_model_with_its_margin():
    model = Measurement({k: (2 * k**0.5 + 0.05 * k) / MARGIN for k in LENGTHS}).fit()
    assert (model.rounding, model.truncation) == pytest.approx((2, 0.05), rel=0.05)


def test_a_format_1_file_is_read(tmp_path):
    keys = f'[implementation]\naccumulator = "{Path(__file__).with_name("format-1.toml")}:float32-chain"'
    accumulator = load_contract(small_contract(tmp_path, "gemm_row", keys)).numerics.accumulator
    assert (accumulator.rounding, accumulator.truncation, accumulator.bits) == (1.6, 0.001, 24)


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


def test_fp8_sums_are_measured_covered_and_named(tmp_path, monkeypatch):
    """On a device that is the CPU with Hopper's emulation for its FP8 units."""

    def hopper(x, weight, run=None):
        return run_sums(x.float(), weight.float(), run or x.shape[1], 2.0**-6).sum(0)

    sums = {"fp8-dot": partial(hopper, run=128), "fp8-dot-fast": hopper}
    monkeypatch.setattr(_accumulators, "fp8_on", lambda device: sums)
    monkeypatch.setattr(calibrate, "LENGTHS", (16, 64, 256, 512))
    found = calibrate.measure(open_bank("synthetic"), "cpu", 0, lambda *_: None)
    for name in sums:
        assert 0.05 < found[name].share_of_default() < 1 / MARGIN
        assert Measurement(found[name].errors, "float32").share_of_default() > 10
    assert Measurement(found["fp8-dot-fast"].errors, "fp8").share_of_default() > 1

    (tmp_path / "here.toml").write_text(calibrate.to_toml(found, Environment("cpu", "CPU", None, {})))
    for name, run in (("fp8-dot", 128), ("fp8-dot-fast", None)):
        keys = f'[implementation]\naccumulator = "here.toml:{name}"'
        contract = load_contract(small_contract(tmp_path, "gemm_w8a8", keys, "{ m = 1 }"))
        assert contract.numerics.accumulator == found[name].fit()
        assert (contract.numerics.accumulator.bits, contract.numerics.accumulator.run) == (13, run)


@pytest.mark.parametrize("fast", [False, True])
def test_the_call_of_scaled_mm(fast):
    x = torch.arange(-8.0, 8).repeat(16, 1).to(torch.float8_e4m3fn)
    assert torch.equal(_accumulators._scaled_mm(x, x, fast), x.float() @ x.float().T)


@pytest.mark.parametrize("name", ["fp8-dot", "fp8-dot-fast", "fp8-scaled-mm", "fp8-scaled-mm-fast"])
def test_the_built_in_fp8_accumulators_cover_what_hopper_gave(tmp_path, name):
    keys = f'[implementation]\naccumulator = "sm_90:{name}"'
    measured = load_contract(small_contract(tmp_path, "gemm_w8a8", keys, "{ m = 1 }")).numerics.accumulator
    builtin = ACCUMULATORS["fp8-fast" if name.endswith("fast") else "fp8"]
    assert (measured.bits, measured.run) == (builtin.bits, builtin.run)
    assert measured.rounding <= builtin.rounding and measured.truncation <= builtin.truncation


def test_a_sum_that_is_not_finite_gives_no_calibration(monkeypatch):
    monkeypatch.setattr(_accumulators, "_matmul", lambda x, weight: x.float() @ weight.float().T / 0)
    with pytest.raises(InputError, match="float32-matmul gave a sum that is not finite"):
        calibrate.measure(open_bank("synthetic"), "cpu", 0, lambda *_: None)

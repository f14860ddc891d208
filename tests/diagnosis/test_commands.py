"""Each command that runs a kernel gives the same diagnosis."""

import pytest
import torch
from typer.testing import CliRunner

from kernelproof._cli import app
from support.recording import save
from support.running import small_contract

KERNELS = """
def sound(x, weight, scale):
    return (x.float() @ (weight.float() * scale[:, None]).T).bfloat16()

def flipped(x, weight, scale):
    return sound(x, weight, scale.flip(0))
"""
KERNEL, FAULT = ["--kernel", "flips.py:flipped", "--device", "cpu"], "`scale` is read along axis 0 in reverse"


@pytest.fixture
def contract(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flips.py").write_text(KERNELS)
    return small_contract(tmp_path, "gemm_row")


def output(*words):
    done = CliRunner().invoke(app, list(words))
    assert done.exit_code == 1, (done.output, done.exception)
    return done.stdout


def test_recorded_calls_and_their_table(contract, tmp_path):
    (calls := tmp_path / "calls").mkdir()
    x, weight = torch.randn(4, 32).bfloat16(), torch.randn(24, 32).to(torch.float8_e4m3fn)
    save(calls, {"x": x, "weight": weight, "scale": torch.rand(24)})
    assert f"likely fault: {FAULT}" in output(
        "check", "flips.py:sound", *KERNEL, "--calls=calls", "--markdown=a"
    )
    table = (tmp_path / "a").read_text()
    assert (
        FAULT in table
        and "`x [4, 32], weight [24, 32], scale [24]`" in table
        and "Only recorded calls" in table
    )


def test_a_campaign_and_its_report(contract):
    words = [
        "campaign",
        "nightly",
        "--store=runs.db",
        f"--contract={contract}",
        "--bank=synthetic",
        "--cases=1",
    ]
    assert f"likely fault: {FAULT}" in output(*words, *KERNEL)
    assert f"Likely fault: {FAULT}" in output("report", "--store=runs.db")


def test_a_hunt(contract):
    text = output("hunt", contract, *KERNEL, "--seconds=1")
    assert f"likely fault: {FAULT}" in text

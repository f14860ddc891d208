"""A campaign holds a kernel to one scale rule, also across a stop."""

import signal
from pathlib import Path

from kernelproof._hunting import saved
from support.campaigns import results, start, wait_for
from support.running import small_contract

# While `gate` exists it follows `floor`, and waits at its sixth case.
KERNEL = """import pathlib, time
from kernelproof.kernels import _torch
HERE, seen = pathlib.Path(__file__).parent, set()

def quantize_mxfp4(x):
    seen.add(repr(x.tolist()))
    if (early := (HERE / "gate").exists()) and len(seen) > 5:
        (HERE / "waiting").touch()
        time.sleep(300)
    return _torch.quantize_mxfp4(x, scale_rule="floor" if early else "ceil")
"""


def test_the_rule_from_before_a_stop_still_binds(campaign, command, folder):
    (folder / "k.py").write_text(KERNEL)
    small_contract(folder, "quantize_mxfp4", shapes="{ m = 9, k = 96 }")
    text = (folder / "c.toml").read_text()
    (folder / "c.toml").write_text(text.replace("mine.py", "k.py").replace("gemm_row", "quantize_mxfp4"))
    (folder / "gate").touch()
    process = start("c.toml", "--store", "s.db", "--run-id", "a", cwd=folder)
    wait_for(folder / "waiting", process)
    process.send_signal(signal.SIGINT)
    process.communicate()
    (folder / "gate").unlink()
    assert campaign("--run-id", "a")[0] == 1
    (result,) = results(Path("s.db"))
    failed = [case for case in result.cases if case.findings]
    assert result.scale_rules == ["floor"]
    assert {(case.findings[0].check, case.repeat.split()[-1]) for case in failed} == {("scale_rule", "floor")}
    assert command("export", "--store", "s.db", "--out", "case.safetensors")[0] == 0
    assert saved.read(folder / "case.safetensors").contract.numerics.scale_rule == "floor"
    assert "follows the scale rule ceil" in campaign(store="whole.db")[1]

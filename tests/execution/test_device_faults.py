"""What only a GPU can get wrong."""

import pytest
import torch

from support.running import kernelproof, read_strict_json, small_contract

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

KERNELS = """
import torch

def sound(x, weight, scale):
    return (x.double() @ (weight.double() * scale[:, None]).T).float().bfloat16()

def faults_once(x, weight, scale):
    if not x.any():
        x[torch.tensor([1 << 40], device=x.device)] += 1
    return sound(x, weight, scale)

def on_the_host(x, weight, scale):
    return sound(x, weight, scale).cpu()

held = {}
def stale_in_a_graph(x, weight, scale):
    if not torch.cuda.is_current_stream_capturing():
        held["x"] = x.clone()
    return sound(held["x"], weight, scale)
"""


def test_a_device_fault_a_wrong_device_and_a_stale_graph(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    names = [f"--kernel=k.py:{name}" for name in ("faults_once", "on_the_host", "stale_in_a_graph", "sound")]
    options = ["--bank=synthetic", "--cases=1", "--json=out.json"]
    kernelproof("check", small_contract(tmp_path, "gemm_row"), *names, *options, cwd=tmp_path)
    results = read_strict_json(tmp_path / "out.json")["results"]
    assert [each["verdict"] for each in results] == ["error", "fail", "fail", "pass"]
    (faulted,), _, (stale,), _ = ([c for c in each["cases"] if c["verdict"] != "pass"] for each in results)
    assert "zero-input" in faulted["id"] and "graph" in stale["findings"][0]["message"]

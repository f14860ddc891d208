"""`check --calls` with a plain torch function in place of a contract."""

import inspect
import json
import shlex
import textwrap
from types import SimpleNamespace

import pytest
import torch

from kernelproof.testing import assert_contract
from support.recording import record, run, save, write

MODEL = """
    import torch

    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.eps = torch.nn.Parameter(torch.rand(96).bfloat16() + 0.5), 1e-2

        def _normed(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

        def forward(self, x, residual=None, *, dtype=torch.bfloat16):
            if residual is not None:
                x = residual.add_(x)
            return {"y": (self._normed(x.float()) * self.weight).to(dtype), "cache": None}

    def sound(self, x, residual, dtype):
        x = x if residual is None else residual.add_(x)
        return torch.nn.functional.rms_norm(x.float(), [96], self.weight.float(), self.eps).to(dtype)

    def forgets_to_write(self, x, residual, dtype):
        return sound(self, x if residual is None else x + residual, None, dtype)

    if __name__ == "__main__":
        norm, x = Norm(), torch.randn(2, 96, 5).bfloat16().mT
        norm(x[0, :0]), norm(x[0], dtype=torch.float16), norm(x, x.flip(0))
"""


def test_a_method_judges_kernels_on_its_own_calls_with_nothing_declared(tmp_path):
    write(tmp_path, model=MODEL)
    record(tmp_path, "model:Norm", "model.py")
    kernels = ["--kernel", "model.py:sound", "--kernel", "model.py:forgets_to_write"]
    done = run(tmp_path, "check", "model:Norm.forward", *kernels, "--calls", "calls", "--json", "out.json")
    assert done.returncode == 1, done.stderr
    sound, faulty = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (sound["verdict"], [each["verdict"] for each in sound["cases"]]) == (
        "pass",
        ["skipped", "pass", "pass"],
    )
    assert [each["verdict"] for each in faulty["cases"]] == ["skipped", "pass", "fail"]
    assert "x bfloat16[2, 5, 96] strides [480, 1, 5]" in done.stdout
    again = run(tmp_path, *shlex.split(faulty["cases"][2]["repeat"])[1:])
    assert again.returncode == 1 and "1 of 1 cases did not pass" in again.stdout


def reference(tmp_path, text):
    write(tmp_path, ref=f"import torch\n{text}")
    return f"{tmp_path}/ref.py:reference"


def test_a_reference_may_take_attributes_by_name_and_a_fault_is_named(tmp_path):
    def norm(x, weight, eps):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    source = reference(
        tmp_path, textwrap.dedent(inspect.getsource(norm)).replace("def norm", "def reference")
    )
    module = SimpleNamespace(weight=torch.linspace(1, 2, 64).bfloat16(), eps=1e-2, unused=torch.ones(1))
    save(tmp_path, {"self": module, "hidden": torch.arange(576.0).sin().view(9, 64).bfloat16()})
    assert_contract(norm, source, calls=tmp_path)
    with pytest.raises(AssertionError, match=r"(?s)matches: .*outside the envelope"):
        assert_contract(lambda x, weight, eps: norm(x, weight, 0), source, calls=tmp_path)


def test_a_tensor_that_was_passed_twice_is_one_tensor(tmp_path):
    x = torch.randn(8)
    save(tmp_path, {"x": x, "out": x.view(8)})
    source = reference(tmp_path, "def reference(x, out): out.copy_(x.flip(0))")

    def one_by_one(x, out):
        for i in range(8):
            out[i] = x[7 - i]

    assert_contract(lambda x, out: one_by_one(x.clone(), out), source, calls=tmp_path)
    with pytest.raises(AssertionError, match="4 of 8 elements"):
        assert_contract(one_by_one, source, calls=tmp_path)


@pytest.mark.parametrize("x", [torch.full([4, 8], torch.nan), torch.ones(0, 8)], ids=["nan", "empty"])
def test_a_call_with_nothing_to_judge_is_no_pass(tmp_path, x):
    save(tmp_path, {"weight": torch.ones(8), "x": x})
    source = reference(tmp_path, "def reference(weight, x): return x * weight")
    with pytest.raises(AssertionError, match="No evidence"):
        assert_contract(torch.mul, source, calls=tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def reference(x, y): return x + y", "call-1.* nothing in the call gives `y`"),
        ("def reference(x): return x @ x", "call-1.* the reference reference raised RuntimeError"),
        ("def reference(x): return torch.linalg.pinv(x)", "cannot be followed through .*linalg"),
        ("def reference(x): pass", "returns nothing"),
        ("def referense(x): pass", "did you mean referense"),
    ],
)
def test_a_reference_that_cannot_judge_a_call_is_bad_input(tmp_path, text, cause):
    save(tmp_path, {"x": torch.rand(2, 3)})
    with pytest.raises(ValueError, match=cause):
        assert_contract(lambda x: x, reference(tmp_path, text), calls=tmp_path)


@pytest.mark.parametrize("kernel", [lambda x, *, by: x * by, lambda t, factor: t * factor])
def test_a_kernel_may_take_a_keyword_as_the_program_did_and_lack_a_default(tmp_path, kernel):
    save(tmp_path, {"x": torch.randn(8), "by": 3, "dim": -1})
    source = reference(tmp_path, "def reference(x, by=2, dim=-1, *, fast=False): return x * by")
    assert_contract(kernel, source, calls=tmp_path)
    with pytest.raises(AssertionError, match="TypeError"):
        assert_contract(lambda x: x * 3, source, calls=tmp_path)

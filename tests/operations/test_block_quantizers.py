"""The contracts of the block quantizers: scale rules, conventions, and a third party's kernels."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_this_process
from kernelproof._hunting import saved
from kernelproof._hunting.target import Target
from kernelproof._model.case import Case
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import checks, kernelproof, messages, read_strict_json, run_here, small_contract

TWO_SHAPES = "{ m = 9, k = 96 }, { m = 1, k = 32 }"
BY_BATCH = """from kernelproof.kernels import _torch

def quantize(x):
    return _torch.quantize_mxfp4(x, scale_rule="half" if len(x) == 1 else "rceil")
"""


def test_torchao_passes_under_the_rule_of_each_of_its_modes(tmp_path):
    if not find_spec("torchao") and not os.environ.get("CI"):
        pytest.skip("torchao is not installed")
    script, tests = Path(__file__).with_name("_torchao_verdicts.py"), str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, script, tmp_path], env=os.environ | {"PYTHONPATH": path}
    )
    found = json.loads(output.splitlines()[-1])
    assert "outside the envelope" in found.pop("quantize_nvfp4_inverse")
    modes = {
        f"quantize_mxfp{bits} {mode}": [mode] for bits in "48" for mode in ("floor", "rceil", "ceil", "even")
    }
    assert found == modes | {"quantize_mxfp4 even": ["even", "even-fp4"], "quantize_nvfp4": ["least-normal"]}


def test_a_change_of_rule_with_the_shape_fails_and_so_does_its_repeat_command(tmp_path):
    (tmp_path / "k.py").write_text(BY_BATCH)
    contract = small_contract(tmp_path, "quantize_mxfp4", shapes=TWO_SHAPES)
    words = ["--kernel", "k.py:quantize", "--bank", "synthetic", "--cases", "1", "--json", "out.json"]
    assert kernelproof("check", contract, *words, cwd=tmp_path).returncode == 1
    (result,) = read_strict_json(tmp_path / "out.json")["results"]
    failed = next(case for case in result["cases"] if case["findings"])
    assert " here, but rceil on " in failed["findings"][0]["message"]
    again = kernelproof(*shlex.split(failed["repeat"])[1:], cwd=tmp_path)
    assert (again.returncode, "under the scale rule rceil" in again.stdout) == (1, True)


def test_a_hunt_saves_a_change_of_rule_as_a_case_that_fails_alone(tmp_path):
    def kernel(x):
        return _torch.quantize_mxfp4(x, scale_rule="ceil" if len(x) == 1 else "floor")

    contract = load_contract(small_contract(tmp_path, "quantize_mxfp4", shapes=TWO_SHAPES))
    with Runner(Options("synthetic", "cpu"), in_this_process({"kernel": kernel})) as runner:
        target = Target(runner, contract, "kernel")
        cases = [target.build(Case("probe", shape, 0, "ordinary-values")) for shape in contract.shapes]
        assert [target.run(each).verdict for each in cases] == ["pass", "fail"]
        (tmp_path / "case").write_bytes(saved.to_bytes(cases[1], "kernel", []))
        assert runner.call(saved.read(tmp_path / "case"), ["kernel"])[0].result.verdict == "fail"


def test_a_change_of_rule_on_a_view_fails(tmp_path):
    def kernel(x):
        return _torch.quantize_mxfp8(x, scale_rule="rceil" if x.is_contiguous() else "even-fp4")

    assert checks(run_here(small_contract(tmp_path, "quantize_mxfp8"), kernel)) == {"scale_rule"}


@pytest.mark.parametrize(
    ("name", "rule"), [("quantize_mxfp8", "half"), ("quantize_nvfp4", "least-subnormal")]
)
def test_a_rule_is_named_and_can_be_required(tmp_path, name, rule):
    kernel, shape = partial(getattr(_torch, name), scale_rule=rule), "{ m = 9, k = 96 }"
    assert run_here(small_contract(tmp_path, name, shapes=shape), kernel).scale_rules == [rule]
    pinned = small_contract(tmp_path, name, f'scale_rule = "{rule}"', shape)
    assert [run_here(pinned, each).verdict for each in (kernel, getattr(_torch, name))] == ["pass", "fail"]


def floored(x):
    """Raises amax to 1e-10 by one more element, as vLLM's group quantizer does by a clamp."""
    scale = _torch.quantize_group128_ue8m0(x)[1].clamp(min=2.0**-42)
    return (x.float() / scale.repeat_interleave(128, 1)).to(torch.float8_e4m3fn), scale


@pytest.mark.parametrize(
    ("name", "kernel", "line"),
    [
        ("quantize_mxfp4", partial(_torch.quantize_mxfp4, ties="away"), 'ties = "away"'),
        ("quantize_nvfp4", partial(_torch.quantize_nvfp4, ties="toward-zero"), 'ties = "toward-zero"'),
        ("quantize_group128_ue8m0", floored, "amax_floor = 1e-10"),
    ],
)
def test_a_missing_convention_fails_and_is_advised(tmp_path, name, kernel, line):
    result = run_here(small_contract(tmp_path, name, shapes="{ m = 19, k = 256 }"), kernel, cases=1)
    assert (result.verdict, result.advice.splitlines()[-1]) == ("fail", line)


def test_a_short_last_block_must_not_reach_into_the_next_row(tmp_path):
    def kernel(x):
        codes, scale = _torch.quantize_mxfp4(torch.cat([x, x.roll(-1, 0)[:, : -x.shape[1] % 32]], 1))
        return codes[:, : x.shape[1] // 2], scale

    contract = small_contract(tmp_path, "quantize_mxfp4_ragged", shapes="{ m = 9, k = 70 }")
    assert [run_here(contract, each).verdict for each in (_torch.quantize_mxfp4, kernel)] == ["pass", "fail"]


def test_unpacked_codes_are_told_as_a_wrong_shape(tmp_path):
    def kernel(x):
        codes, scale = _torch.quantize_mxfp4(x)
        return codes.repeat_interleave(2, 1), scale

    result = run_here(small_contract(tmp_path, "quantize_mxfp4", shapes="{ m = 2, k = 64 }"), kernel)
    assert "codes is [2, 64], should be [2, 32]" in messages(result)


@pytest.mark.parametrize(
    ("name", "keys", "shape", "words"),
    [
        ("quantize_mxfp4", "", "{ m = 1, k = 48 }", "multiple of 32"),
        ("quantize_mxfp4_ragged", "", "{ m = 1, k = 47 }", "multiple of 2"),
        ("quantize_mxfp4", 'scale_rule = "flor"', None, "scale_rule: 'flor' is unknown here; .*floor"),
        ("quantize_token", 'scale_rule = "floor"', None, "this operation has none"),
        ("quantize_token", 'ties = "away"', None, "ties: quantize_token has no such setting"),
    ],
)
def test_a_key_that_cannot_hold_is_refused(tmp_path, name, keys, shape, words):
    with pytest.raises(InputError, match=words):
        load_contract(small_contract(tmp_path, name, keys, shape))

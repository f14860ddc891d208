"""The contracts go red when a step is taken out of a real kernel."""

import inspect

import pytest
import torch

from kernelproof.kernels import _torch
from kernelproof.kernels._torch import kv
from kernelproof.operations import OPERATIONS
from support.running import run_here, small_contract


def edited(name, before, after):
    source = inspect.getsource(kv)
    assert source.count(before) == 1
    namespace = {}
    exec(source.replace(before, after), namespace)
    return namespace[name]


def breached(result, check):
    return {case.id.split("-")[-2] for case in result.cases if any(f.check == check for f in case.findings)}


@pytest.mark.parametrize("scale", ["k_scale", "v_scale"])
def test_the_kv_read_without_a_scale_fails_the_f32_and_the_bf16_gate(scale):
    result = run_here("kv_read", edited("kv_read", f"length) * {scale}", "length)"))
    assert breached(result, "implementation.max_nmse") == {"f32", "bf16"}
    assert {f.limit for case in result.cases for f in case.findings if f.check.endswith("nmse")} == {
        1e-6,
        1e-4,
    }
    assert result.diagnosis == f"`attention` drops {scale[0].upper()}'s scale"


@pytest.mark.parametrize("name", ["k", "v"])
def test_the_kv_store_without_its_division_fails_byte_identity(name):
    result = run_here(
        "kv_store", edited("kv_store", f"over_scale({name}, {name}_scale, variant)", f"{name}.float()")
    )
    assert breached(result, "byte_identical") == {"f32", "bf16", "f16"}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_contract_passes_its_kernel_and_fails_one_wrong_element(tmp_path, name):
    # FP8 matrix units may soundly be as far off as this fault is.
    keys = '[implementation]\naccumulator = "float32"' if "w8a8" in name else ""
    bit = {1: 0, 2: 8 if name.endswith("fp8_q") else 1, 4: 16}  # FP8 weights move a result by many steps
    bit |= {2: 14} if name.startswith("moe_mxfp4") else {}  # and so does a sum of experts in BF16
    bit |= {2: 5} if name == "attention" else {}  # truncated weights move a sum that cancels by several
    sound, contract = getattr(_torch, name), small_contract(tmp_path, name, keys)

    def wrong(*arguments):
        result = sound(*arguments)
        tensor = arguments[2] if result is None else result[0] if isinstance(result, tuple) else result
        integers = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])
        integers[(-1,) * tensor.dim()] ^= 1 << bit[tensor.element_size()]
        return result

    assert run_here(contract, sound).verdict == "pass"
    result = run_here(contract, wrong)
    assert (result.verdict, result.cases[0].verdict, result.diagnosis) == ("fail", "fail", None)

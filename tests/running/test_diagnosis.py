"""Faults written without the catalogue's code are named by it, and others are not."""

import pytest
import torch

from kernelproof.kernels import _torch
from support.running import run_here, small_contract


def gemm(dequantize=lambda w, s: w.double() * s[:, None], store=torch.Tensor.bfloat16):
    return lambda x, weight, scale: store((x.double() @ dequantize(weight, scale).double().T).float())


@pytest.mark.parametrize(
    ("kernel", "diagnosis"),
    [
        (gemm(), None),
        (
            gemm(store=lambda y: y.view(torch.bfloat16)[:, 1::2].clone()),
            "`kp.bf16(kp.dot(x, weight))` truncates instead of rounding",
        ),
        (gemm(lambda w, s: w.double() * s.bfloat16()[:, None]), "`scale` is held in bf16"),
        (gemm(lambda w, s: w.double() * s[:, None] / 2), "`weight` is read with the other of OCP and FNUZ"),
        (gemm(lambda w, s: w.double() * s[:, None] * 1.01), None),
        (gemm(store=lambda y: y.bfloat16() * torch.nan), None),
    ],
)
def test_a_fault_is_named_only_when_a_known_one_gives_the_same_outputs(tmp_path, kernel, diagnosis):
    assert run_here(small_contract(tmp_path, "gemm_row"), kernel).diagnosis == diagnosis


def test_a_fault_that_would_fail_a_case_which_the_kernel_passes_is_not_named(tmp_path):
    contract = small_contract(tmp_path, "gemm_row", shapes="{ m = 3, n = 131, k = 259 }")
    assert run_here(contract, gemm(store=lambda y: y.bfloat16() * 0)).diagnosis == "gives zeros"
    result = run_here(contract, gemm(store=lambda y: y.bfloat16() * (y.abs().max() < 1e6)))
    assert (result.verdict, result.diagnosis) == ("fail", None)


def test_a_fault_that_differs_only_on_a_late_probe_is_not_named(tmp_path):
    def floored(routed, shared, rms_weight, up_weight, epsilon):
        return _torch.latent_tail_bf16(routed, shared, rms_weight, up_weight, max(epsilon, 1e-20))

    result = run_here(small_contract(tmp_path, "latent_tail_bf16"), floored)
    assert (result.verdict, result.diagnosis) == ("fail", None)


def quantizer(scale_of, quotient):
    def kernel(x):
        amax = x.float().abs().amax(1, keepdim=True)
        scale = torch.where(amax > 0, scale_of(amax), 1.0)
        return quotient(x.float(), scale, amax).clamp(-448, 448).to(torch.float8_e4m3fn), scale[:, 0]

    return kernel


@pytest.mark.parametrize("operation", ["prepack_row", "quantize_token"])
@pytest.mark.parametrize("scale_of", [lambda amax: amax / 448, lambda amax: amax * (1 / 448)])
@pytest.mark.parametrize(
    ("quotient", "words"),
    [
        (lambda x, scale, amax: x * (1 / scale), "reciprocal"),
        (lambda x, scale, amax: x * (torch.tensor(448.0) / amax).nan_to_num(posinf=1), "largest / amax"),
        (lambda x, scale, amax: (x / scale).half().float(), "through f16"),
    ],
)
def test_a_quantizers_fault_is_named_whichever_sound_scale_it_has(
    tmp_path, operation, scale_of, quotient, words
):
    shapes = f"{{ {'n' if operation == 'prepack_row' else 'm'} = 67, k = 259 }}"
    result = run_here(small_contract(tmp_path, operation, shapes=shapes), quantizer(scale_of, quotient))
    assert words in (result.diagnosis or "")


def test_a_fault_that_is_right_on_a_case_does_not_explain_its_failure(tmp_path):
    def kernel(weight):
        amax = weight.float().abs().amax(1)
        return _torch.prepack_row(weight)[0], torch.where(amax > 0, amax * (1 / 448), 1.0)

    result = run_here(small_contract(tmp_path, "prepack_row", shapes="{ n = 67, k = 259 }"), kernel)
    assert (result.verdict, result.diagnosis) == ("fail", None)


def test_a_wrong_scale_is_not_lent_to_a_fault_of_the_codes(tmp_path):
    kernel = quantizer(lambda amax: amax / 447, lambda x, scale, amax: x * (1 / scale))
    result = run_here(small_contract(tmp_path, "quantize_token", shapes="{ m = 67, k = 259 }"), kernel)
    assert (result.verdict, result.diagnosis) == ("fail", None)


def test_a_case_that_is_wrong_on_a_view_alone_does_not_keep_a_fault_from_being_named(tmp_path):
    def kernel(weight):
        weight = weight.as_strided(weight.shape, (weight.shape[1], 1))
        codes, scale = _torch.prepack_row(weight)
        return codes, scale * (scale >= 2.0**-126)

    result = run_here(small_contract(tmp_path, "prepack_row"), kernel)
    assert result.diagnosis == "a subnormal scale is flushed to zero"

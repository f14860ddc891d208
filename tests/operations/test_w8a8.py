"""The W8A8 contracts: their formulas against the exact oracles, and their accumulators."""

import numpy as np
import pytest
import torch

from kernelproof import oracles
from kernelproof._running.cases import plan
from kernelproof._running.prepared import PreparedCase
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from kernelproof.kernels._accumulators.hopper import run_sums
from kernelproof.oracles._rounding import bits
from support.running import checks, run_here, small_contract

BANK = open_bank("synthetic")
LONG = "{ m = 5, n = 40, k = 1100 }"
SHAPES = {
    "gemm_w8a8": LONG,
    "gemm_w8a8_block": "{ m = 5, n = 131, k = 640 }",
    "quantize_token": "{ m = 9, k = 203 }",
    "quantize_group128": "{ m = 9, k = 256 }",
    "quantize_tensor": "{ m = 9, k = 203 }",
}


def contract(folder, name, keys="", shapes=None):
    return small_contract(folder, name, f"probe_shapes = []\n{keys}", shapes or SHAPES[name])


def settings(path):
    loaded = load_contract(path)
    return {case.name or case.id: PreparedCase.of(loaded, case, BANK) for case in plan(loaded, 2, 0)}


def on_hopper(run):
    def kernel(x, weight, x_scale, weight_scale):
        sums = run_sums(x.float(), weight.float(), run or x.shape[1], 2.0**-6).sum(0)
        return (sums * x_scale[:, None] * weight_scale).bfloat16()

    return kernel


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        (name, keys)
        for name in SHAPES
        for keys in ({"fmt": "e4m3"}, {"fmt": "e4m3fnuz"}, {"fmt": "e4m3fnuz", "largest": 224})
        if "largest" not in keys or name.startswith("quantize")
    ],
)
def test_the_formula_gives_the_exact_oracles_bits_and_judges_every_element(tmp_path, name, keys):
    stated = "\n".join(f"{key.replace('fmt', 'format')} = {value!r}" for key, value in keys.items())
    for case, setting in settings(contract(tmp_path, name, stated)).items():
        exact = getattr(oracles, name)(*setting.operands.arguments.values(), **keys)
        outputs = setting.standard.reference.outputs
        for expected, wanted in zip(outputs, exact if isinstance(exact, tuple) else [exact], strict=True):
            both_zero = (expected.value == 0) & (wanted == 0) if name.startswith("gemm") else False
            assert ((bits(expected.value) == bits(wanted)) | both_zero).all(), case
            assert expected.unjudged is None, case


@pytest.mark.parametrize("name", ["gemm_w8a8", "gemm_w8a8_block"])
def test_probes_pin_what_real_weights_leave_open(tmp_path, name):
    found = settings(contract(tmp_path, name))
    for probe in ("integers", "large-partial-sums", "one-hot"):
        (expected,) = found[probe].standard.reference.outputs
        assert (expected.low == expected.high).mean() > 0.95, probe


@pytest.mark.parametrize(
    ("accumulator", "verdicts"),
    [("float32", ["pass", "fail", "fail"]), ("fp8", ["pass", "pass", "fail"]), ("fp8-fast", ["pass"] * 3)],
)
def test_an_accumulator_admits_its_own_sums_and_finer_ones(tmp_path, accumulator, verdicts):
    path = contract(tmp_path, "gemm_w8a8", f'[implementation]\naccumulator = "{accumulator}"')
    results = [run_here(path, kernel) for kernel in (_torch.gemm_w8a8, on_hopper(128), on_hopper(None))]
    assert [result.verdict for result in results] == verdicts
    if accumulator == "fp8":
        assert "fast accumulation" in results[2].diagnosis


def test_a_subnormal_factor_unpins_a_sum_that_would_fit_in_13_bits(tmp_path):
    """0.5 - 0.5 + 2^-12, of which Hopper keeps nothing."""
    loaded = load_contract(contract(tmp_path, "gemm_w8a8"))
    x, weight = (oracles.encode(np.array([each])) for each in ([2.0**-9] * 3, [256, -256, 0.125]))
    codes = [each.view(loaded.numerics.fmt.dtype) for each in (x, weight)]
    arguments = dict(zip("xwab", [*codes, *np.ones((2, 1), np.float32)], strict=True))
    (expected,) = loaded.operation.expect(arguments, loaded.numerics).outputs
    got = run_sums(*(torch.from_numpy(oracles.decode(each)) for each in (x, weight)), 128, 2.0**-6).item()
    assert expected.low.item() <= got == 0 < expected.value.item()


def test_240_for_224_is_named(tmp_path):
    path = contract(tmp_path, "quantize_token_fnuz224", shapes=SHAPES["quantize_token"])
    result = run_here(path, lambda x: _torch.quantize_token(x, dtype=torch.float8_e4m3fnuz))
    assert "envelope" in checks(result)
    assert result.diagnosis == "takes 240 for the largest code, not 224"


def test_a_ragged_last_block_is_named(tmp_path):
    """Only the whole blocks tell it from a kernel that never reads the last scale."""

    def kernel(x, weight, x_scale, weight_scale):
        rows = torch.arange(len(weight_scale)).clamp(max=len(weight) // 128 - 1)
        return _torch.gemm_w8a8_block(x, weight, x_scale, weight_scale[rows])

    shapes = "{ m = 5, n = 259, k = 256 }, { m = 5, n = 256, k = 256 }"
    result = run_here(contract(tmp_path, "gemm_w8a8_block", shapes=shapes), kernel)
    assert result.diagnosis == "a ragged last block of N takes the scale of the block before"


@pytest.mark.parametrize("accumulator", ["fp8", "fp8-fast"])
@pytest.mark.parametrize("kept", [11, 12])
@pytest.mark.parametrize("name", ["gemm_w8a8", "gemm_w8a8_block"])
def test_a_sum_that_is_rounded_before_its_scales_fails(tmp_path, name, kept, accumulator):
    def kernel(x, weight, x_scale, weight_scale):
        width = x.shape[1] if x_scale.ndim == 1 else 128
        by_row = weight_scale[:, None] if x_scale.ndim == 1 else weight_scale.repeat_interleave(128, 0)
        total = 0
        for i, (a, b) in enumerate(
            zip(x.float().split(width, 1), weight.float().split(width, 1), strict=True)
        ):
            fraction, exponent = torch.frexp(a @ b.T)
            rounded = torch.ldexp((fraction * 2**kept).round(), exponent - kept)
            total = total + rounded * x_scale.reshape(len(x), -1)[:, i, None] * by_row[: len(b), i]
        return total.bfloat16()

    keys = f'[implementation]\naccumulator = "{accumulator}"'
    assert checks(run_here(contract(tmp_path, name, keys, "{ m = 1, n = 40, k = 128 }"), kernel)) == {
        "envelope"
    }

"""What follows from a formula: an exact value, an envelope that holds sound kernels, and faults that show."""

import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelproof import formula as kp
from kernelproof._mutation import catalogue
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof._schema.own_operations import operations_in
from kernelproof.fixtures._locate import open_bank
from kernelproof.oracles._envelope import ACCUMULATORS
from kernelproof.oracles._tape.evaluate import evaluate
from support.running import ROOT, checks, run_here

ZOO, SWIGLU = Path(__file__).with_name("zoo.py"), ROOT / "examples" / "swiglu.py"
X = kp.activations("m", "k", dtype="f32")


@kp.operation({"x": X, "w": kp.weights("n", "k", dtype="f32")})
def product(x, w):
    return kp.bf16(kp.dot(x, w)), kp.f32(kp.dot(x, w))


@pytest.mark.parametrize("source", [f"{ZOO}:{name}" for name in operations_in([ZOO])] + [str(SWIGLU)])
def test_every_derived_fault_is_caught_and_no_sound_kernel_is_failed(source):
    report = catalogue.mutate(load_contract(source), open_bank("synthetic"), Options(device="cpu", cases=1))
    assert len(report.mutants) > 15 and len(report.sound) > 2
    assert report.problems == []


def _nearest(exact, precision):
    if not exact:
        return 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (exponent + 1 - precision)
    return float(round(exact / step) * step)


_TERMS = st.builds(
    math.ldexp, st.integers(-(2**24) + 1, 2**24 - 1) | st.integers(-3, 3), st.integers(-40, 10)
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(_TERMS, _TERMS), min_size=1, max_size=5), st.booleans(), _TERMS)
def test_a_rounded_product_is_exact_under_cancellation_and_beside_ties(pairs, cancel, speck):
    if cancel:
        pairs = [*pairs, (1.0, 257.0), (speck, 2.0**-60), *((-a, b) for a, b in pairs)]
    x, w = np.array(pairs, np.float32).T[:, None]
    exact = sum(Fraction(a) * Fraction(b) for a, b in pairs)
    assert [float(each[0, 0]) for each in product(x, w)] == [_nearest(exact, 8), _nearest(exact, 24)]


def _envelope(definition, *operands, accumulator="float32"):
    numerics = load_contract("gemm_row").numerics
    tape = definition._operation.formula.trace(operands, numerics)
    return evaluate(tape, operands, ACCUMULATORS[accumulator])


def test_a_sum_is_pinned_only_while_every_partial_sum_fits_the_accumulator():
    def width(large, accumulator):
        x = np.array([[large, 1, -large]], np.float32)
        ends = _envelope(product, x, np.ones_like(x), accumulator=accumulator)[1].envelope
        return (ends.high - ends.low).item()

    assert width(2.0**23, "float32") == 0 < width(2.0**24, "float32")
    assert width(2.0**10, "fp8") == 0 < width(2.0**23, "fp8")


def test_a_scale_after_an_exact_sum_may_be_applied_to_its_terms():
    @kp.operation({"x": X, "scale": kp.number(0.1, 1)})
    def scaled(x, scale):
        return kp.f32(kp.sum(x) * scale)

    x, scale = np.array([[1001, -1000]], np.float32), np.float32(0.1)
    ends = _envelope(scaled, x, 0.1)[0].envelope
    assert ends.value[0] != (x * scale).sum()
    assert ends.low[0] <= (x * scale).sum() <= ends.high[0]
    assert _envelope(scaled, x, 0.5)[0].envelope.high[0] == 0.5


def test_an_element_where_a_sound_kernel_may_overflow_is_not_judged():
    @kp.operation({"x": X})
    def naive(x):
        return kp.f32(kp.exp(x) / (1 + kp.exp(x)))

    assert _envelope(naive, np.array([[1, 100]], np.float32))[0].unjudged.tolist() == [[False, True]]


def _quantizer(nudge, codes_follow):
    def kernel(x):
        amax = x.float().abs().amax(1)
        scale = torch.where(amax > 0, amax / 448, 1)
        nudged = torch.where(amax > 0, (scale.view(torch.int32) + nudge).view(torch.float32), 1)
        codes = x.float() / (nudged if codes_follow else scale)[:, None]
        return codes.clamp(-448, 448).to(torch.float8_e4m3fn), nudged

    return kernel


@pytest.mark.parametrize(
    ("nudge", "follow", "found"), [(1, True, set()), (1, False, {"envelope"}), (64, True, {"envelope"})]
)
def test_later_steps_are_held_to_the_scale_that_the_kernel_returns(tmp_path, nudge, follow, found):
    path = tmp_path / "quantizer.toml"
    path.write_text('operation = "quantize_token"\nshapes = [{ m = 64, k = 256 }]\n')
    assert checks(run_here(str(path), _quantizer(nudge, follow))) == found

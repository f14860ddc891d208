"""The ways in which a tape saves work change no result, and its tighter ranges still hold sound kernels."""

import numpy as np
import pytest

from kernelproof import formula as kp
from kernelproof.operations import OPERATIONS
from kernelproof.operations._operation import Numerics
from kernelproof.oracles import _products
from kernelproof.oracles._envelope import ACCUMULATORS
from kernelproof.oracles._formats import BF16, FORMATS
from kernelproof.oracles._tape import bands, row_factors
from kernelproof.oracles._tape.evaluate import evaluate
from kernelproof.oracles._tape.values import record

FLOAT32, E4M3 = ACCUMULATORS["float32"], FORMATS["e4m3"]


def envelopes(formula, **operands):
    outputs = evaluate(record(formula, operands, E4M3), list(operands.values()), FLOAT32)
    return [[x.astype(float) for x in (o.envelope.value, o.envelope.low, o.envelope.high)] for o in outputs]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(BF16)


FORMULAS = {
    "by rows": (lambda x, y: kp.bf16(kp.pad(kp.exp(x - kp.max(x)[:, None]), 99)), True),
    "beside a matrix": (lambda x, y: kp.bf16(kp.dot(x, y) + kp.sum(y)), True),
    "a factor for each column": (lambda x, y: kp.bf16(y * kp.max(x)[None, :]), True),
    "with its own transpose": (lambda x, y: kp.bf16(x + x.transpose(0, 1)), False),
    "with its own last row": (lambda x, y: kp.bf16(x - x[-1]), False),
    "by itself": (lambda x, y: kp.bf16(kp.dot(x, x)), False),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_bands_of_rows_give_what_the_whole_gives(monkeypatch, name):
    (formula, is_cut), operands = FORMULAS[name], {"x": normal(70, 70), "y": normal(70, 70, seed=1)}
    whole = envelopes(formula, **operands)
    monkeypatch.setattr(bands, "_ELEMENTS", 500)
    assert (len(list(bands.bands(record(formula, operands, E4M3)))) > 1) == is_cut
    assert np.array_equal(envelopes(formula, **operands), whole)


def test_a_quantizers_bands_keep_the_freedom_of_a_late_tiny_row(monkeypatch):
    weight, numerics = normal(20, 64), Numerics(E4M3, None, FLOAT32)
    weight[17] *= BF16.type(2.0**-130)

    def codes():
        found = OPERATIONS["prepack_row"].expect({"weight": weight}, numerics).outputs[0]
        return [each.tobytes() for each in (found.value, found.low, found.high)]

    whole = codes()
    monkeypatch.setattr(bands, "_ELEMENTS", 200)
    assert codes() == whole and whole[1] != whole[2]


def test_a_factor_that_a_row_shares_pins_more_and_holds_every_such_factor(monkeypatch):
    routed, rms_weight, up_weight = normal(1, 3584), normal(3584, seed=1), normal(300, 3584, seed=2)
    operands = {"routed": routed, "shared": np.zeros((1, 300), BF16), "rms_weight": rms_weight}
    operands |= {"up_weight": up_weight, "epsilon": 1e-5}
    ((_, low, high),) = envelopes(_products.tail, **operands)
    x = routed.astype(float)
    exact = x * rms_weight.astype(float) / np.sqrt(np.mean(x**2) + 1e-5)
    results = [
        ((exact * (1 + units * 2.0**-24)).astype(BF16).astype(float) @ up_weight.astype(float).T).astype(BF16)
        for units in range(-270, 271, 10)
    ]
    assert all(((low <= each) & (each <= high)).all() for each in results)
    assert len({each.tobytes() for each in results}) > 5
    monkeypatch.setattr(row_factors, "_PIECES", 1)
    ((_, wide_low, wide_high),) = envelopes(_products.tail, **operands)
    assert (low == high).mean() > (wide_low == wide_high).mean() + 0.1


def test_a_sum_allows_for_a_chain_in_which_an_outlier_absorbs_every_term():
    x = np.float32([[1] + [0.9 * 2.0**-24] * 4000])
    ((_, low, high),) = envelopes(lambda x: kp.f32(kp.sum(x)), x=x)
    assert low <= x.cumsum()[-1] <= high


def test_a_scale_of_the_wrong_size_is_refused():
    declared = {"codes": kp.weights("n", "k", dtype="fp8"), "scale": kp.scales("codes", (1, None))}
    definition = kp.operation(declared)(lambda codes, scale: kp.bf16(kp.dequantize(codes, scale)))
    with pytest.raises(ValueError, match=r"`scale` must have shape \[3\], not \[4\]"):
        definition(np.ones((3, 2), np.uint8), np.ones(4, np.float32))

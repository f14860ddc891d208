"""Formulas that quantize to MX blocks, for a result or for an inner value."""

import numpy as np
import pytest

from kernelproof import formula as kp
from kernelproof._mutation import catalogue
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.oracles._formats import BF16, E2M1, FORMATS
from kernelproof.oracles._tape.block_scales import BlockScaling, ElementRounding, block_scale, requantized
from kernelproof.oracles._tape.bounds import Bounds

OPERATIONS = """
from kernelproof import formula as kp

ROWS = {"x": kp.activations("m", "k"), "weight": kp.weights("k")}
KEYS = {"multiple_of": {"k": 2}, "sweep": False}

@kp.operation(ROWS, shapes=[{"m": 19, "k": 70}], **KEYS)
def norm(x, weight, *, scale_rule):
    return kp.quantize_mx(x * kp.rsqrt(kp.sum(x * x) / 70 + 1e-6)[..., None] * weight, "fp4", scale_rule)

@kp.operation(
    ROWS | {"weight": kp.weights("n", "k")},
    shapes=[{"m": 9, "n": 21, "k": 70}],
    scale_rules=["rceil", "half"],
    **KEYS,
)
def product(x, weight, *, scale_rule):
    return kp.bf16(kp.dot(kp.through_mx(x, "fp8", scale_rule), weight))
"""


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("norm", ["changes its rule with the magnitude", "has its nibbles swapped", "truncates"]),
        ("product", ["is not quantized", "rounds ties away", "has a scale that is half as large"]),
    ],
)
def test_every_rule_passes_and_the_faults_of_a_quantizer_are_caught(tmp_path, name, faults):
    (tmp_path / "blocks.py").write_text(OPERATIONS)
    contract = load_contract(f"{tmp_path / 'blocks.py'}:{name}")
    report = catalogue.mutate(contract, open_bank("synthetic"), Options(device="cpu", cases=1))
    assert [(each.name, each.message) for each in report.sound if each.outcome != "passed"] == []
    assert "follows the scale rule half" in [each.name for each in report.sound]
    caught = "\n".join(each.name for each in report.mutants if each.outcome == "caught")
    assert [each for each in faults if each not in caught] == []


def test_calling_an_operation_gives_packed_codes_and_scale_bytes():
    @kp.operation({"x": kp.activations("m", "k")})
    def quantize(x, *, scale_rule, ties):
        return kp.quantize_mx(x, "fp4", scale_rule, block=4, ties=ties)

    x = np.array([[7, -2.5, 0.25, 1, 0.5, 0]], BF16)
    assert [each.tolist() for each in quantize(x)] == [[[0xC7, 0x20, 0x06]], [[127, 124]]]
    assert quantize(x, ties="away")[0].tolist() == [[0xD7, 0x21, 0x06]]
    assert quantize(x, scale_rule="rceil")[1].tolist() == [[128, 124]]


@pytest.mark.parametrize("element", [E2M1, FORMATS["e4m3"]], ids=lambda each: each.name)
@pytest.mark.parametrize("doubt", [1e-3, 0.3, 0.9])
def test_an_uncertain_block_encloses_the_result_of_each_block_within_it(element, doubt):
    rng, scaling, rounding = (
        np.random.default_rng(0),
        BlockScaling.of(element, "rceil"),
        ElementRounding(element, "even"),
    )

    def through(x):
        amax = Bounds(
            *(
                each.max(-1, keepdims=True)
                for each in (abs(x.value), np.minimum(abs(x.low), abs(x.high)), x.magnitude)
            )
        )
        return requantized(x, block_scale(amax, scaling, 0), rounding)

    x = rng.standard_normal((2000, 4))
    whole = through(Bounds(x, x - doubt * abs(x), x + doubt * abs(x)))
    one = through(Bounds.point(x * (1 + doubt * rng.uniform(-1, 1, x.shape)))).value
    assert ((whole.low <= one) & (one <= whole.high)).all()
    assert doubt > 0.1 or (whole.low == whole.high).mean() > 0.95

"""The oracles of the block quantizers, against the plain NumPy ones that are held to torchao and gfloat."""

import numpy as np
import pytest

from kernelproof import oracles
from kernelproof.operations import _block_probes as probes
from kernelproof.oracles import _microscaling as plain
from kernelproof.oracles._block_quantizers import LEAST_SCALES
from kernelproof.oracles._formats import BF16, E2M1, E8M0, F32, FORMATS
from kernelproof.oracles._layouts import unpack

E4M3 = FORMATS["e4m3"]


def steps_and_ties(fmt):
    blocks, rng = probes.Blocks(59, 56 * fmt.size, fmt.size, fmt.element), np.random.default_rng(0)
    return np.concatenate([probes.every_step(blocks, rng), probes.ties(blocks, rng)])


@pytest.mark.parametrize("rule", plain.RULES)
@pytest.mark.parametrize(
    ("oracle", "element"), [(oracles.quantize_mxfp4, E2M1), (oracles.quantize_mxfp8, E4M3)]
)
def test_mx(oracle, element, rule):
    x = steps_and_ties(fmt := plain.BlockFormat("", element, 32, E8M0))
    codes, scales = oracle(x, scale_rule=rule)
    np.testing.assert_equal((unpack(codes, element), scales), plain.quantize_mx(x, fmt, plain.RULES[rule]))


def test_ue8m0():
    x = steps_and_ties(fmt := plain.BlockFormat("", E4M3, 128, E8M0))
    codes, scales = plain.quantize_mx(x, fmt, plain.RULES["rceil"])
    np.testing.assert_equal(oracles.quantize_group128_ue8m0(x), (codes, E8M0.values[scales].astype(F32)))


@pytest.mark.parametrize("g", [2.0**-7, 0.0123])
@pytest.mark.parametrize(("rule", "least"), LEAST_SCALES.items())
def test_nvfp4(rule, least, g):
    x = probes.nvfp4_scales(probes.Blocks(64, 1024, 16, E2M1), g, np.random.default_rng(0))
    codes, scales = oracles.quantize_nvfp4(x, F32.type([g]), scale_rule=rule)
    wanted_codes, wanted_scales = plain.quantize_nvfp4(x, g, least)
    np.testing.assert_equal(
        (E2M1.values[unpack(codes, E2M1)] + 0, scales), (E2M1.values[wanted_codes] + 0, wanted_scales)
    )


@pytest.mark.parametrize(
    ("ties", "wanted"),
    [
        ("even", [0, 1, 1, 2, 2, 4, 4]),
        ("away", [0.5, 1, 1.5, 2, 3, 4, 6]),
        ("toward-zero", [0, 0.5, 1, 1.5, 2, 3, 4]),
    ],
)
def test_ties(ties, wanted):
    x = np.resize([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], (1, 32)) * [[1], [-1]]
    codes = oracles.quantize_mxfp4(x.astype(BF16), ties=ties)[0]
    assert E2M1.values[unpack(codes, E2M1)][:, :7].tolist() == [wanted, [-each for each in wanted]]


@pytest.mark.parametrize("element", [E2M1, E4M3], ids=lambda each: each.name)
def test_the_steps_of_the_probes_tell_apart_all_rules_that_differ_on_any_amax(element):
    def kinds(amaxes):
        return len({plain.shared_scale(amaxes, element, rule).tobytes() for rule in plain.RULES.values()})

    assert kinds(probes.steps_of(element)) == kinds(1 + np.arange(128) / 128) == 5 + (element is E4M3)

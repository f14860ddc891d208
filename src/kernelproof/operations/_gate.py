"""The operation `mla_gate`, which multiplies attention's output by the sigmoid of a product."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._formats import BF16
from kernelproof.oracles._products import gated
from kernelproof.oracles._tape.packed import Packed

from . import _formula as kp
from ._dot_probes import any_weights, exact_probes
from ._operation import Arguments, Numerics, Operands, Probe, Rng
from ._packing import PLAIN, Product


def _from_bank(bank: Bank, draw: Draw, shape: Product, numerics: Numerics) -> Operands:
    sample, rng = bank.kimi("gate", draw, shape.n, shape.k), draw.rng(1)
    hidden = sample.activations(shape.m, rng)
    arguments = {"hidden": hidden, "gate_weight": sample.weight, "attention": sample.beside(hidden, rng)}
    return Operands(arguments, sample.provenance)


def _embed(x: np.ndarray, weights: Packed, rng: Rng, reach: int = 4) -> Arguments:
    size = len(x), len(weights.data)
    attention = values.log_uniform(size, -reach, reach, rng) * values.signs(size, rng)
    return {"hidden": x.astype(BF16), "gate_weight": weights.data, "attention": attention.astype(BF16)}


def _sweep(count: int) -> np.ndarray:
    """Gives every bfloat16 from 1/8 to 8, of either sign."""
    sizes = np.ldexp(values.BF16_MANTISSAS, np.arange(-3, 3)[:, None]).ravel()
    return np.append(sizes, -sizes)


def _extremes(count: int) -> np.ndarray:
    """Gives the logits at which exp overflows or underflows in float16 or float32, and some far beyond."""
    sizes = np.concatenate([np.arange(8, 110, 0.5), np.ldexp(1.5, np.arange(-100, 127, 3)), [0.0]])
    return np.append(sizes, -sizes)


def _near_ties(count: int) -> np.ndarray:
    """Gives the logits whose sigmoid is nearest a bfloat16 tie, where a rough exp or division shows."""
    sizes = np.ldexp(values.BF16_MANTISSAS, np.arange(-10, 6)[:, None]).ravel()
    logits = np.append(sizes, -sizes)
    distance = np.abs(np.frexp(1 / (1 + np.exp(-logits)))[0] * 256 % 1 - 0.5)
    return logits[np.argsort(distance.round(9), kind="stable")[:count]]


def _sigmoid(logits: Callable[[int], np.ndarray], shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
    """Gives a one-hot input that reads the logits from a column of the weights."""
    weights = any_weights(PLAIN, shape.n, shape.k, numerics, rng)
    columns = rng.integers(shape.k, size=shape.m)
    weights.data[:, columns] = values.fill(logits(shape.m * shape.n).astype(BF16), (shape.m, shape.n), rng).T
    x = np.zeros((shape.m, shape.k))
    x[np.arange(shape.m), columns] = 1
    return _embed(x, weights, rng, reach=60 if logits is _extremes else 4)


_OPERANDS = {
    "hidden": kp.activations("m", "k"),
    "gate_weight": kp.weights("n", "k"),
    "attention": kp.activations("m", "n"),
}
_PROBES = (
    *exact_probes(PLAIN, _embed, logits=True),
    Probe("sigmoid-sweep", partial(_sigmoid, _sweep), exact=True),
    Probe("sigmoid-extremes", partial(_sigmoid, _extremes), exact=True),
    Probe("sigmoid-near-ties", partial(_sigmoid, _near_ties), exact=True),
)

OPERATIONS = (
    PLAIN.product(
        gated,
        _OPERANDS,
        _PROBES,
        kimi=True,
        name="mla_gate",
        from_bank=_from_bank,
        zeroable={"hidden": (0, 1), "gate_weight": (0, 1)},
        like_result=("attention",),
    ),
)

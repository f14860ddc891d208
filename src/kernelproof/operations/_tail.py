"""The operations `latent_tail_bf16` and `latent_tail_fp8`: a norm h, a product with it, and a sum."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._formats import BF16, F32
from kernelproof.oracles._products import fp8_tail, normalize, tail
from kernelproof.oracles._tape.packed import Packed

from . import _formula as kp
from ._dot_probes import aim_beside_ties, any_weights, exact_probes, long_ties, one_hot
from ._operation import Arguments, Numerics, Operands, Operation, Probe, Rng
from ._packing import PLAIN, ROW, Packing, Product

# Each probe of the norm has a size for `routed`, and an epsilon.
_NORMS = {
    "norm-read-back": (1.0, 1e-5),
    "epsilon-matters": (2.0**-9, 3.3e-6),
    "epsilon-above-one": (1.0, 7.3),
    "small-routed-small-epsilon": (2.0**-21, 3.1e-13),
    "tiny-routed-tiny-epsilon": (2.0**-45, 1.3e-27),
    "huge-routed-huge-epsilon": (2.0**48, 3.1e28),
    "zero-routed-least-epsilon": (0.0, 2.0**-126),
}


@dataclass(frozen=True)
class _Tail:
    packing: Packing

    def operation(self, name: str) -> Operation:
        fp8 = self.packing is ROW
        probes = (
            *exact_probes(self.packing, self.embed),
            Probe("every-code-one-hot" if fp8 else "one-hot", self.every_code),
            *(Probe(kind, partial(self.read_back, *norm), exact=True) for kind, norm in _NORMS.items()),
            Probe("long-ties-large-shared", long_ties(self.packing, self.outweigh), exact=True),
            Probe("routed-with-an-offset", self.offset, exact=True),
            *(Probe(f"norm-beside-ties-{i}", partial(self.beside_ties, i), exact=True) for i in range(4)),
        )
        operands = {
            "routed": kp.activations("m", "k"),
            "shared": kp.activations("m", "n"),
            "rms_weight": kp.weights("k"),
            **self.packing.declared("up_weight", "up_scale"),
            "epsilon": kp.number(2.0**-126, 2.0**100),
        }
        return self.packing.product(
            fp8_tail if fp8 else tail,
            operands,
            probes,
            kimi=True,
            name=name,
            from_bank=self.from_bank,
            # To zero a column of `routed` would change its norm, on which the exact probes rest.
            zeroable={"routed": (0,), "shared": (0, 1), "rms_weight": (0,), "up_weight": (0, 1)},
            like_result=("shared",),
        )

    def arguments(
        self, routed: np.ndarray, shared: np.ndarray, rms_weight: np.ndarray, weights: Packed, epsilon: float
    ) -> Arguments:
        return {
            "routed": routed.astype(BF16),
            "shared": shared.astype(BF16),
            "rms_weight": rms_weight.astype(BF16),
            **self.packing.arguments(weights, "up_weight", "up_scale"),
            "epsilon": float(epsilon),
        }

    def from_bank(self, bank: Bank, draw: Draw, shape: Product, numerics: Numerics) -> Operands:
        sample, rng = bank.kimi("tail", draw, shape.n, shape.k), draw.rng(1)
        routed, rms_weight, epsilon = (
            sample.activations(shape.m, rng),
            sample.rms_weight(),
            bank.model.epsilon,
        )
        shared = sample.beside(normalize(routed, rms_weight, epsilon), rng)
        weights = self.packing.pack(sample.weight, numerics)
        arguments = self.arguments(routed, shared, rms_weight, weights, epsilon)
        return Operands(arguments, sample.provenance, sample.weight)

    def embed(self, x: np.ndarray, weights: Packed, rng: Rng) -> Arguments:
        """Makes h equal x: `routed` has its signs, at one power of two, and `rms_weight` its sizes."""
        signs = values.signs(x.shape[1:], rng)
        routed = np.sign(x) * signs * np.ldexp(1.0, rng.integers(4, 9, (len(x), 1)))
        size = len(x), len(weights.data)
        shared = rng.integers(-16, 17, size) * (rng.random(size) < 0.5)
        return self.arguments(routed, shared, np.abs(x[0]) * signs, weights, 1e-6)

    def outweigh(self, x: np.ndarray, weights: Packed, rng: Rng) -> Arguments:
        """Makes most of `shared` so large that it pushes a sum's last bit out of float32, if added there."""
        sums = weights.products(x)[0]
        return self.embed(x, weights, rng) | {
            "shared": (sums * rng.choice([0, 6, 11], sums.shape)).astype(BF16)
        }

    def every_code(self, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        routed, rms_weight = one_hot(shape.m, weights, rng), values.log_uniform((shape.k,), -2, 1, rng)
        aim_beside_ties(normalize(routed.astype(BF16), rms_weight.astype(BF16), 1e-5), weights, rng)
        return self.arguments(routed, np.zeros((shape.m, shape.n)), rms_weight, weights, 1e-5)

    def read_back(
        self, size: float, epsilon: float, shape: Product, numerics: Numerics, rng: Rng
    ) -> Arguments:
        """Gives operands whose result is h itself."""
        m, n, k = shape.m, shape.n, shape.k
        weights = self.selecting(rng.permutation(k), shape, numerics)
        routed = values.log_uniform((m, k), -3, 0, rng) * values.signs((m, k), rng) * size
        routed[:, [0, -1]] *= 16  # so that a mean which leaves out either end shows
        shared = np.zeros((m, n)) if size else values.log_uniform((m, n), -4, 4, rng)
        return self.arguments(routed, shared, values.log_uniform((k,), -2, 1, rng), weights, epsilon)

    def offset(self, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        """Puts the mean of `routed` far from zero and beside a bf16 tie, for a norm built on moments."""
        arguments = self.read_back(1.0, 1e-6, shape, numerics, rng)
        routed = 4.4 + rng.uniform(-1.5, 1.5, (shape.m, shape.k))
        routed += 4 + 12.5 / 32 - routed.mean(axis=1, keepdims=True)
        return arguments | {"routed": (routed * values.signs((shape.m, 1), rng)).astype(BF16)}

    def beside_ties(self, part: int, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        """Puts a few elements of h just beyond a sound norm's reach of a tie, where a rough one flips them.

        Epsilon brings the variance to a value that was chosen first, in this quarter of two binades.
        """
        a, b = (1 + each / 128 for each in np.triu_indices(128))
        variances = 4.0 ** ((part + rng.random((32, 1))) / 4)
        steps = np.frexp(a * b / np.sqrt(variances))[0] * 256
        sides = np.multiply.outer([1, -1], (steps % 1 - 0.5) / steps)
        sides[sides < 32 * 2.0**-24] = 1
        best = sides.min(axis=2).max(axis=0).argmin()
        variance = variances[best, 0]
        chosen = np.argsort(sides[:, best], kind="stable")[:, :5].T.ravel()[: shape.k]
        columns = rng.permutation(shape.k)[: len(chosen)]
        routed, rms_weight = np.zeros((shape.m, shape.k)), np.ones(shape.k)
        routed[:, columns], rms_weight[columns] = (
            a[chosen] * values.signs((shape.m, len(chosen)), rng),
            b[chosen],
        )
        routed *= 2.0 ** np.floor(np.log2(0.9 * variance / np.mean(routed**2)) / 2)
        weights, epsilon = self.selecting(columns, shape, numerics), variance - np.mean(routed**2)
        return self.arguments(routed, np.zeros((shape.m, shape.n)), rms_weight, weights, epsilon)

    def selecting(self, columns: np.ndarray, shape: Product, numerics: Numerics) -> Packed:
        """Gives weights whose every row holds a single 1, in these columns by turns."""
        n, fmt = shape.n, self.packing.fmt(numerics)
        data = np.zeros((n, shape.k), fmt.dtype if fmt else BF16)
        data[np.arange(n), np.resize(columns, n)] = 1
        return Packed(data, np.ones((n, 1), F32) if fmt else None)


OPERATIONS = (_Tail(PLAIN).operation("latent_tail_bf16"), _Tail(ROW).operation("latent_tail_fp8"))

"""The operations `gemm_row`, `gemm_group64` and `kda_input`, which multiply bfloat16 by FP8 weights."""

from dataclasses import dataclass

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._formats import BF16
from kernelproof.oracles._products import gemm, padded_gemm
from kernelproof.oracles._tape.packed import Packed

from . import _formula as kp
from ._dot_probes import aim_beside_ties, any_weights, exact_probes, one_hot
from ._operation import Arguments, Numerics, Operands, Operation, Probe, Rng
from ._packing import GROUP64, ROW, Packing, Product


@dataclass(frozen=True)
class _Gemm:
    packing: Packing
    kda: bool = False

    def operation(self, name: str) -> Operation:
        probes = (
            *exact_probes(self.packing, self.arguments),
            Probe("every-code-one-hot", self.every_code),
            Probe("zero-input", self.zero_input, exact=True),
            *([Probe("far-apart-scales", self.far_apart)] if self.packing.group else []),
            *([] if self.kda else [Probe("ordinary-values", self.ordinary, everywhere=True)]),
        )
        operands = {"hidden" if self.kda else "x": kp.activations("m", "k"), **self.packing.declared()}
        formula = padded_gemm if self.kda else gemm
        return self.packing.product(formula, operands, probes, self.kda, name=name, from_bank=self.from_bank)

    def arguments(self, x: np.ndarray, weights: Packed, rng: Rng) -> Arguments:
        return {"hidden" if self.kda else "x": x.astype(BF16), **self.packing.arguments(weights)}

    def from_bank(self, bank: Bank, draw: Draw, shape: Product, numerics: Numerics) -> Operands:
        if self.kda:
            sample = bank.kimi("kda", draw, shape.n, shape.k)
        else:
            sample = bank.matrix(draw, shape.n, shape.k, self.packing.group or 1)
        rng = draw.rng(1)
        arguments = self.arguments(
            sample.activations(shape.m, rng), self.packing.pack(sample.weight, numerics), rng
        )
        return Operands(arguments, sample.provenance, sample.weight)

    def every_code(self, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        x = one_hot(shape.m, weights, rng)
        aim_beside_ties(x, weights, rng)
        return self.arguments(x, weights, rng)

    def ordinary(self, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        """Gives full mantissas, which show a narrow type on a path that only some shapes take.

        A huge input, which meets zero weights, shows one of narrow range even if each token is scaled.
        """
        weight = values.choose(rng.standard_normal(256).astype(BF16), (shape.n, shape.k), rng)
        x = rng.standard_normal((shape.m, shape.k))
        if shape.k > 2:
            column = rng.integers(1, shape.k - 1)
            x[:, column], weight[:, column] = x[:, column] * 2.0**40, 0
        return self.arguments(x, self.packing.pack(weight, numerics), rng)

    def far_apart(self, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        """Gives neighbouring scales whose ratio may be past float32's range, though no term is."""
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        assert weights.scale is not None
        exponents = rng.choice([-72, 64], weights.scale.shape)
        weights.scale[...] = np.ldexp(rng.uniform(1, 2, weights.scale.shape), exponents)
        large = (exponents > 0).repeat(shape.k // exponents.shape[1], axis=1)
        weights.data[1::2][large[1::2]] = 0  # so that in these rows the small groups make the result
        return self.arguments(rng.standard_normal((shape.m, shape.k)), weights, rng)

    def zero_input(self, shape: Product, numerics: Numerics, rng: Rng) -> Arguments:
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        return self.arguments(np.zeros((shape.m, shape.k)), weights, rng)


OPERATIONS = (
    _Gemm(ROW).operation("gemm_row"),
    _Gemm(GROUP64).operation("gemm_group64"),
    _Gemm(GROUP64, kda=True).operation("kda_input"),
)

"""gemm_row, gemm_group64 and kda_input."""

from dataclasses import dataclass

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw, project
from kernelproof.oracles._dot import Weights
from kernelproof.oracles._formats import BF16
from kernelproof.oracles._gemm import gemm_envelope, pad_columns

from ._dot_probes import aim_beside_ties, any_weights, exact_probes, one_hot
from ._operation import Arguments, Expected, Numerics, Operands, Operation, Probe, Quantization, Reference
from ._packing import GROUP64, ROW, Packing
from ._shapes import FixedGroupedProduct, FixedProduct, GroupedProduct, Product


@dataclass(frozen=True)
class _Gemm:
    packing: Packing
    kda: bool = False

    def operation(self, name: str, shape: type[Product]) -> Operation:
        probes = (
            *exact_probes(self.packing, self.arguments),
            Probe("every-code-one-hot", self.every_code),
            Probe("zero-input", self.zero_input, exact=True),
            *([Probe("far-apart-scales", self.far_apart)] if self.packing.group else []),
            *([] if self.kda else [Probe("ordinary-values", self.ordinary, everywhere=True)]),
        )
        zeroable = {"hidden" if self.kda else "x": (0, 1), "weight": (0, 1)}
        return Operation(
            name, shape, self.from_bank, self.expect, probes, self.quantization, sums=True, zeroable=zeroable
        )

    def arguments(self, x: np.ndarray, weights: Weights, rng: np.random.Generator) -> Arguments:
        return {"hidden" if self.kda else "x": x.astype(BF16), **self.packing.arguments(weights)}

    def from_bank(self, bank: Bank, draw: Draw, shape: Product, numerics: Numerics) -> Operands:
        if self.kda:
            assert shape.n and shape.k
            sample = bank.kimi("kda", draw, shape.n, shape.k)
        else:
            sample = bank.matrix(draw, shape.n, shape.k, self.packing.group or 1)
        rng = draw.rng(1)
        arguments = self.arguments(
            sample.activations(shape.m, rng), self.packing.pack(sample.weight, numerics), rng
        )
        return Operands(arguments, sample.provenance, sample.weight)

    def expect(self, arguments: Arguments, numerics: Numerics) -> Reference:
        x, weight, scale = arguments.values()
        envelope = gemm_envelope(x, self.packing.weights(weight, scale, numerics), numerics.accumulator)
        ends = [envelope.value, envelope.low, envelope.high]
        ends = [pad_columns(end) for end in ends] if self.kda else ends
        return Reference((Expected("result", ("row", "column"), *ends),))

    def quantization(self, operands: Operands, reference: Reference, numerics: Numerics) -> Quantization:
        x, weight, scale = operands.arguments.values()
        assert operands.original is not None
        outputs = project(x, operands.original), reference.outputs[0].value[:, : len(weight)]
        return Quantization(operands.original, self.packing.weights(weight, scale, numerics), outputs)

    def every_code(self, shape: FixedProduct, numerics: Numerics, rng: np.random.Generator) -> Arguments:
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        x = one_hot(shape.m, weights, rng)
        aim_beside_ties(x, weights, rng)
        return self.arguments(x, weights, rng)

    def ordinary(self, shape: FixedProduct, numerics: Numerics, rng: np.random.Generator) -> Arguments:
        """Full mantissas show a narrow type on a path that only some shapes take.

        A huge input, which meets zero weights, shows one of narrow range even if each token is scaled.
        """
        weight = values.choose(rng.standard_normal(256).astype(BF16), (shape.n, shape.k), rng)
        x = rng.standard_normal((shape.m, shape.k))
        if shape.k > 2:
            column = rng.integers(1, shape.k - 1)
            x[:, column], weight[:, column] = x[:, column] * 2.0**40, 0
        return self.arguments(x, self.packing.pack(weight, numerics), rng)

    def far_apart(self, shape: FixedProduct, numerics: Numerics, rng: np.random.Generator) -> Arguments:
        """The ratio of two neighbouring scales may be past float32's range, though no term is."""
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        exponents = rng.choice([-72, 64], weights.scale.shape)
        weights.scale[...] = np.ldexp(rng.uniform(1, 2, weights.scale.shape), exponents)
        large = (exponents > 0).repeat(shape.k // exponents.shape[1], axis=1)
        weights.data[1::2][large[1::2]] = 0  # so that in these rows the small groups make the result
        return self.arguments(rng.standard_normal((shape.m, shape.k)), weights, rng)

    def zero_input(self, shape: FixedProduct, numerics: Numerics, rng: np.random.Generator) -> Arguments:
        weights = any_weights(self.packing, shape.n, shape.k, numerics, rng)
        return self.arguments(np.zeros((shape.m, shape.k)), weights, rng)


OPERATIONS = (
    _Gemm(ROW).operation("gemm_row", Product),
    _Gemm(GROUP64).operation("gemm_group64", GroupedProduct),
    _Gemm(GROUP64, kda=True).operation("kda_input", FixedGroupedProduct),
)

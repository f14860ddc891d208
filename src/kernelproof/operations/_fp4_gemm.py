"""The GEMMs of MXFP4 and NVFP4 operands."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.fixtures._fp4 import Quantized
from kernelproof.oracles import _fp4_products as formulas
from kernelproof.oracles._formats import E2M1, F32
from kernelproof.oracles._layouts import pack
from kernelproof.oracles._microscaling import (
    MXFP4,
    NVFP4,
    RULES,
    BlockFormat,
    nvfp4_global_scale,
    quantize_mx,
    quantize_nvfp4,
)

from . import _formula as kp
from . import _fp4_gemm_probes as probes
from ._formula.shapes import shape_model
from ._operation import Arguments, Expected, Numerics, Operands, Operation, Reference
from ._packing import Product

_DERIVED = ("ordinary-values", "one-sign", "any-magnitude")
_EXACT_IN_BF16 = [f"`kp.dequantize({name}, {name}_scale)` is rounded to bf16" for name in ("x", "weight")]


def _product(fmt: BlockFormat) -> Operation:
    is_mx = fmt is MXFP4
    operands = {
        "x": kp.activations("m", "k", dtype="fp4"),
        "weight": kp.weights("n", "k", dtype="fp4"),
        "x_scale": kp.scales("x", (1, fmt.size), "e8m0" if is_mx else "fp8"),
        "weight_scale": kp.scales("weight", (1, fmt.size), "e8m0" if is_mx else "fp8"),
    } | ({} if is_mx else {"alpha": kp.number(1e-14, 1e3)})
    variants = ["bf16-splits"] if is_mx else []
    declare = kp.operation(operands, multiple_of={"k": fmt.size}, variants=variants, harmless=_EXACT_IN_BF16)
    product = declare(formulas.mxfp4 if is_mx else formulas.nvfp4)
    everywhere = (probes.every_code, probes.large_partial_sums, probes.one_hot, probes.least_scales)
    exact = (probes.extreme_x_scales, probes.extreme_weight_scales, probes.far_apart_scales) if is_mx else ()
    own = [
        *(product._as_probe(each, everywhere=True) for each in everywhere),
        product._as_probe(probes.nan_scales, everywhere=True, poisons=True),
        *map(product._as_probe, (probes.one_hot_weights, probes.one_tile)),
        *(product._as_probe(each, exact=True) for each in exact),
    ]
    operation = product._built_in(
        [*own, *_DERIVED],
        ieee=True,
        name=f"gemm_{fmt.name}",
        shape=shape_model(product._signature, "mnk"),
        from_bank=partial(_from_bank, fmt),
        faults=f"fp4_gemms:gemm_{fmt.name}",
        zeroable={"x": (0,), "weight": (0,)},
        drafts=True,
        spread_over_rows=("extreme-x-scales",) if is_mx else (),
    )
    return replace(operation, expect=partial(_infinity_for_nan, operation.expect))


def _infinity_for_nan(
    expect: Callable[[Arguments, Numerics], Reference], arguments: Arguments, numerics: Numerics
) -> Reference:
    """Accepts any result that is not finite under a NaN scale, since E8M0's 255 often decodes to infinity."""
    reference = expect(arguments, numerics)
    (expected,) = reference.outputs
    if not (poisoned := np.isnan(expected.value)).any():
        return reference

    def given(theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        unjudged = poisoned & np.isinf(theirs[0])
        return (
            replace(
                expected, unjudged=unjudged if expected.unjudged is None else unjudged | expected.unjudged
            ),
        )

    return Reference(reference.outputs, given)


def _from_bank(fmt: BlockFormat, bank: Bank, draw: Draw, shape: Product, numerics: Numerics) -> Operands:
    """Gives operands from a bank. Weights that it holds in this format keep their own codes and scales."""
    sample = bank.matrix(draw, shape.n, shape.k, fmt.size)
    x = _quantized(sample.activations(shape.m, draw.rng(1)), fmt, draw)
    weight = sample.as_stored(fmt) or _quantized(sample.weight, fmt, draw)
    dtype = np.uint8 if fmt is MXFP4 else fmt.scale.dtype
    arguments: Arguments = {
        "x": x.packed,
        "weight": weight.packed,
        "x_scale": x.scales.view(dtype),
        "weight_scale": weight.scales.view(dtype),
    }
    if fmt is NVFP4:
        arguments["alpha"] = float(F32.type(x.global_scale * weight.global_scale))
    return Operands(arguments, sample.provenance, sample.weight)


def _quantized(values: np.ndarray, fmt: BlockFormat, draw: Draw) -> Quantized:
    """Quantizes a matrix. For MXFP4, the entries of a bank take the scale rules in turn."""
    if fmt is MXFP4:
        g, rules = 1.0, list(RULES.values())
        codes, scales = quantize_mx(values, fmt, rules[draw.entry % len(rules)])
    else:
        g = nvfp4_global_scale(values) or 1.0
        codes, scales = quantize_nvfp4(values, g)
    return Quantized(pack(codes, E2M1), scales, g)


OPERATIONS = (_product(MXFP4), _product(NVFP4))

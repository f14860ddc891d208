"""The quantizers to block formats: MXFP4, MXFP8, NVFP4, and FP8 in groups with power-of-two scales."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles import _block_quantizers as formulas
from kernelproof.oracles._formats import E2M1, F32, F64, FORMATS, Format
from kernelproof.oracles._microscaling import MXFP4, NVFP4, nvfp4_global_scale
from kernelproof.oracles._quantizers import BLOCK

from . import _block_probes as probes
from . import _formula as kp
from ._formula.definition import Definition
from ._formula.reference import OutputSpec
from ._formula.shapes import shape_model
from ._operation import Arguments, Numerics, Operands, Operation, Probe, Rng

_X = {"x": kp.activations("m", "k")}
_RESULTS = (OutputSpec("codes"), OutputSpec("scale", ("row", "block")))
_DERIVED = ("integers", "ordinary-values", "few-bits", "one-hot", "zeros", "one-sign", "any-magnitude")
# Under a global scale of 1, no quotient lies so near a tie that bfloat16 would round it there.
_HARMLESS_UNDER_ONE = (
    "`global_scale` is held in bf16",
    *(f"`{each} * g` leaves out `kp.provided(g, g > 0)`" for each in ("6", "scale")),
    *(
        f"`{each}` is rounded to bf16"
        for each in ("6 * g", "scale * g", "finite / (6 * g)", "blocks / (scale * g)[..., None]")
    ),
)
_NARROW = 2.0**-30
_GLOBAL_SCALES = 2.0**-100, 2.0**117  # between these, no product or reciprocal leaves float32's range


def _with_powers_of_two(
    name: str, formula: Callable[..., Any], size: int, element: Format | None
) -> Operation:
    """Gives a quantizer whose scales are powers of two. An `element` of None is the contract's FP8."""

    def probe(label: str, fill: probes.Filler, everywhere: bool = False) -> Probe:
        def build(shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
            return {"x": fill(probes.Blocks(shape.m, shape.k, size, element or numerics.fmt), rng)}

        return Probe(label, build, everywhere=everywhere)

    def build_narrowed(probe: Probe, shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
        return _narrowed(probe.build(shape, numerics, rng), numerics, size)

    def from_bank(bank: Bank, draw: Draw, shape: Any, numerics: Numerics) -> Operands:
        found = definition._from_bank(bank, draw, shape, numerics)
        return Operands(_narrowed(found.arguments, numerics, size), found.provenance)

    turns = range(len(probes.steps_of(element or FORMATS["e4m3"])))
    own = [
        *(probe(f"rule-steps-{turn}", probes.rule_steps(turn), True) for turn in turns),
        probe("every-step", probes.every_step, True),
        probe("ties", probes.ties, True),
        probe("least-blocks", probes.least_blocks, True),
        probe("largest-blocks", probes.largest_blocks),
        probe("far-below-amax", probes.far_below_amax),
        probe("not-finite", probes.not_finite),
    ]
    definition = kp.operation(_X, multiple_of={"k": size}, variants=["ragged", "narrow"])(formula)
    ragged = shape_model(replace(definition._signature, multiple_of={"k": 2 if element else 1}))
    return definition._built_in(
        [replace(each, build=partial(build_narrowed, each)) for each in (*own, *_derived(definition))],
        _RESULTS,
        name=name,
        from_bank=from_bank,
        faults="block_quantizers:powers_of_two",
        drafts=True,
        spread_over_rows=("every-step", "ties", "least-blocks", "far-below-amax"),
        shapes_of_variants={"ragged": ragged},
    )


def _nvfp4() -> Operation:
    definition = kp.operation(
        _X | {"global_scale": kp.activations(1, dtype="f32")},
        multiple_of={"k": NVFP4.size},
        variants=["inverse", "unscaled"],
        scale_rules=list(formulas.LEAST_SCALES),
        harmless=[f"unscaled: {each}" for each in _HARMLESS_UNDER_ONE],
    )(formulas.nvfp4)

    def aimed(whole_exponent: bool, shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
        exponent = rng.uniform(-40, 24) * (numerics.variant != "unscaled")
        g = float(F32.type(2.0 ** (round(exponent) if whole_exponent else exponent)))
        return _with_global_scale(probes.nvfp4_scales(_blocks(shape), g, rng), numerics, g)

    def filled(fill: probes.Filler, shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
        return _with_global_scale(fill(_blocks(shape), rng), numerics)

    def derived(probe: Probe, shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
        return _with_global_scale(probe.build(shape, numerics, rng)["x"], numerics)

    def from_bank(bank: Bank, draw: Draw, shape: Any, numerics: Numerics) -> Operands:
        found = definition._from_bank(bank, draw, shape, numerics)
        return Operands(_with_global_scale(found.arguments["x"], numerics), found.provenance)

    own = [
        Probe("scales", partial(aimed, False)),
        Probe("ties", partial(aimed, True), everywhere=True),
        Probe("least-blocks", partial(filled, probes.least_blocks)),
        Probe("largest-blocks", partial(filled, probes.largest_blocks)),
        Probe("far-below-amax", partial(filled, probes.far_below_amax)),
        Probe("not-finite", partial(filled, probes.not_finite)),
        *(replace(each, build=partial(derived, each)) for each in _derived(definition)),
    ]
    return definition._built_in(
        own,
        _RESULTS,
        name="quantize_nvfp4",
        from_bank=from_bank,
        zeroable={"x": (0, 1)},
        faults="block_quantizers:nvfp4",
        spread_over_rows=("scales", "ties", "least-blocks", "far-below-amax"),
        drafts=True,
    )


def _derived(definition: Definition) -> list[Probe]:
    """Gives the derived probes that a quantizer keeps, each of which runs at one shape only."""
    return [replace(each, everywhere=False) for each in definition._operation.probes if each.name in _DERIVED]


def _narrowed(arguments: Arguments, numerics: Numerics, size: int) -> Arguments:
    """Zeroes the elements far below their block's amax, if the variant is `narrow`."""
    if numerics.variant == "narrow":
        blocks = arguments["x"].reshape(-1, size)
        sizes = np.abs(blocks.astype(F64))
        blocks[sizes < _NARROW * np.nan_to_num(sizes, posinf=0).max(-1, keepdims=True)] = 0
    return arguments


def _blocks(shape: Any) -> probes.Blocks:
    return probes.Blocks(shape.m, shape.k, NVFP4.size, E2M1)


def _with_global_scale(x: np.ndarray, numerics: Numerics, g: float | None = None) -> Arguments:
    """Gives x with the global scale in the variant's form. By default that is the one that x's amax needs."""
    if g is None:
        g = nvfp4_global_scale(np.nan_to_num(x.astype(F64), posinf=0, neginf=0)) or 1.0
    g = float(np.clip(g, *_GLOBAL_SCALES))
    passed = {"inverse": 1 / g, "unscaled": 1.0}.get(numerics.variant or "", g)
    return {"x": x, "global_scale": np.array([passed], F32)}


OPERATIONS = (
    _with_powers_of_two("quantize_mxfp4", formulas.mxfp4, MXFP4.size, E2M1),
    _with_powers_of_two("quantize_mxfp8", formulas.mxfp8, MXFP4.size, None),
    _with_powers_of_two("quantize_group128_ue8m0", formulas.ue8m0, BLOCK, None),
    _nvfp4(),
)

"""The operations `moe_mxfp4` and `moe_mxfp4_gpt_oss`, which are mixtures of experts with MXFP4 weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles import _experts as formulas
from kernelproof.oracles._experts import DEFAULT_RULES, MoeVariant
from kernelproof.oracles._formats import F32, F64
from kernelproof.oracles._microscaling import MXFP4, RULES
from kernelproof.oracles._rounding import round_to
from kernelproof.oracles._tape.dtypes import dtype_named
from kernelproof.oracles._tape.evaluate import evaluate
from kernelproof.oracles._tape.values import record

from . import _formula as kp
from ._expert_probes import probes
from ._formula.definition import placeholder
from ._formula.operands import Operand, Signature
from ._formula.shapes import shape_model, sizes_of
from ._operation import Arguments, Expected, Numerics, Operands, Operation, Reference, Shape

# Gate and up are an axis of their own here, which `_stacked` merges with the next.
_WEIGHTS = {
    "x": kp.activations("m", "k"),
    "w1": kp.weights("experts", 2, "n", "k", dtype="fp4"),
    "w2": kp.weights("experts", "k", "n", dtype="fp4"),
    "w1_scale": kp.scales("w1", (1, 1, 1, MXFP4.size), "e8m0"),
    "w2_scale": kp.scales("w2", (1, 1, MXFP4.size), "e8m0"),
}
_BIASES = {
    "w1_bias": kp.weights("experts", 2, "n", dtype="f32"),
    "w2_bias": kp.weights("experts", "k", dtype="f32"),
}
_ROUTING = {
    "topk_weights": kp.activations("m", "top_k", dtype="f32"),
    "topk_ids": kp.indices("m", "top_k", below="experts", distinct=True),
}
_HARMLESS = [
    "`gated * linear` is rounded to bf16",
    "`kp.sigmoid(1.702 * gate)` overflows in exp",  # the gate is clamped first
]
_BY_TOKEN = ("x", *_ROUTING)
_Rules = tuple[str, ...]


def _stacked(arguments: Arguments) -> Arguments:
    merged = {name: x for name, x in arguments.items() if name.startswith("w1")}
    return arguments | {name: x.reshape(len(x), -1, *x.shape[3:]) for name, x in merged.items()}


def _from_bank(signature: Signature, bank: Bank, draw: Draw, shape: Shape, numerics: Numerics) -> Operands:
    filled = signature.from_bank(bank, draw, sizes_of(shape), numerics.fmt)
    arguments = _stacked(filled.arguments)
    scores = 1 + np.abs(arguments["topk_weights"].astype(F64))
    arguments["topk_weights"] = (scores / scores.sum(axis=1, keepdims=True)).astype(F32)
    arguments["x"] = round_to(arguments["x"].astype(F64), MoeVariant.of(numerics.variant).dtype)
    return Operands(arguments, filled.provenance)


def _placeholders(signature: Signature, shape: Shape, numerics: Numerics) -> Arguments:
    sizes = sizes_of(shape)
    dtypes = {"x": MoeVariant.of(numerics.variant).dtype} | {
        name: dtype_named(each.dtype, numerics.fmt)
        for name, each in signature.operands.items()
        if name != "x"
    }
    arguments = {name: placeholder(sides, dtypes[name]) for name, sides in signature.shapes(sizes).items()}
    ids = np.arange(sizes["m"] * sizes["top_k"], dtype=np.int32)[::-1] % sizes["experts"]
    return _stacked(arguments) | {"topk_ids": ids.reshape(sizes["m"], -1)}


class _UnderRules:
    """What a formula expects of one call, under whichever scale rules a kernel's result fits.

    Production kernels change their rules with the number of tokens, so a pair need hold for one call only.
    """

    def __init__(self, formula: Callable[..., Any], arguments: Arguments, numerics: Numerics) -> None:
        self._formula, self._operands, self._numerics = formula, formulas.unpacked(arguments), numerics
        self._known: dict[_Rules, Expected] = {}

    def expected(self, rules: _Rules) -> Expected:
        if rules not in self._known:
            self._known[rules] = self._evaluated(self._operands, rules)
        return self._known[rules]

    def given(self, theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        """Gives the expected result under the pair of rules that fits a kernel's best.

        A token that misfits one pair is tried under all others at once, which leaves few to try in full.
        """
        left: list[_Rules] = sorted(product(RULES, RULES), key=lambda rules: rules != DEFAULT_RULES)
        misses: dict[_Rules, int] = {}
        while True:
            wrong = self.expected(rules := left.pop(0)).outside(theirs[0]).sum(axis=1)
            misses[rules] = int(wrong.sum())
            if not wrong.any() or not left:
                break
            token = int(wrong.argmax())
            repeated = {name: self._operands[name][[token] * len(left)] for name in _BY_TOKEN}
            counts = self._evaluated(self._operands | repeated, left).outside(theirs[0][token]).sum(axis=1)
            if counts.min() and 2 * counts.min() >= wrong[token]:
                break
            # If none fits, one that is far nearer tells best what is wrong.
            left = [each for each, count in zip(left, counts, strict=True) if not count] or [
                left[counts.argmin()]
            ]
        return (self.expected(min(misses, key=misses.__getitem__)),)

    def _evaluated(self, operands: Arguments, rules: _Rules | list[_Rules]) -> Expected:
        numerics = self._numerics
        formula = partial(self._formula, variant=numerics.variant, ties=numerics.ties, rules=rules)
        tape = replace(record(formula, operands, numerics.fmt), amax_floor=numerics.amax_floor)
        (output,) = evaluate(tape, list(operands.values()), numerics.accumulator)
        ends, unjudged = output.envelope, output.unjudged if output.unjudged.any() else None
        return Expected("result", ("token", "column"), ends.value, ends.low, ends.high, unjudged=unjudged)


def _expect(formula: Callable[..., Any], arguments: Arguments, numerics: Numerics) -> Reference:
    call = _UnderRules(formula, arguments, numerics)
    return Reference(
        (call.expected(DEFAULT_RULES),), call.given if MoeVariant.of(numerics.variant).bits < 16 else None
    )


def _mixture(
    name: str, formula: Callable[..., Any], operands: dict[str, Operand], variants: list[str]
) -> Operation:
    steps = dict.fromkeys("kn", MXFP4.size)
    definition = kp.operation(operands, multiple_of=steps, variants=variants, harmless=_HARMLESS)(formula)
    signature = definition._signature

    class Layer(shape_model(signature, ("m", "k", "n", "experts", "top_k"))):  # type: ignore[misc]
        def elements(self) -> int:
            weights, rows = 2 * self.experts * self.n * self.k, self.m * self.top_k
            return int(max(weights, rows * max(2 * self.n, self.k)))

        def terms(self) -> int:
            return int(3 * self.m * self.top_k * self.n * self.k)

    return definition._built_in(
        probes(is_gpt_oss="w1_bias" in operands),
        placeholders=partial(_placeholders, signature),
        name=name,
        shape=Layer,
        from_bank=partial(_from_bank, signature),
        expect=partial(_expect, formula),
        quantization=None,
        zeroable={"x": (0, 1), "w1": (0, 1, 2), "w2": (0, 1, 2), "topk_weights": (0, 1)},
        faults="experts:mixtures",
    )


OPERATIONS = (
    _mixture("moe_mxfp4", formulas.experts, _WEIGHTS | _ROUTING, formulas.variant_names("situ", "gelu")),
    _mixture(
        "moe_mxfp4_gpt_oss", formulas.gpt_oss_experts, _WEIGHTS | _BIASES | _ROUTING, formulas.variant_names()
    ),
)

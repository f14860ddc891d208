"""The RMS norms: each kind of result, with and without a residual add before it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernelproof.oracles._microscaling import MXFP4
from kernelproof.oracles._norms import Epilogue, add_norm, norm, to_bf16, to_fp8, to_mx
from kernelproof.oracles._quantizers import BLOCK

from . import _formula as kp
from . import _norm_probes as probes
from ._formula import Value
from ._formula.reference import OutputSpec
from ._operation import Operation

_EPS = {"tiny-eps": 1.3e-27, "eps-above-one": 7.3, "huge-eps": 3.1e28}
# This leaves out the probes of a product's sums, and those of an amax that no norm of normal numbers gives.
_DERIVED = (
    *("ordinary-values", "outliers", "negative-outliers", "one-hot", "zeros", "one-sign", "few-bits"),
    *("far-from-zero", "any-magnitude", "unequal-rows", "huge-input"),
    *(f"range-{end}-{name}" for name in ("x", "weight") for end in ("low", "high")),
)


@dataclass(frozen=True)
class _Kind:
    """A kind of result: bfloat16, or codes and scales."""

    suffix: str
    epilogue: Epilogue
    results: tuple[str, ...] = ("codes", "scale")
    bits: int = 4  # the significant bits of a result
    run: int = 1  # K is a multiple of this


_KINDS = (
    _Kind("", to_bf16, ("result",), bits=8),
    _Kind("_fp8_token", partial(to_fp8, None)),
    _Kind("_fp8_group128", partial(to_fp8, BLOCK), run=BLOCK),
    _Kind("_mxfp4", partial(to_mx, "fp4"), bits=2, run=MXFP4.size),
    _Kind("_mxfp8", partial(to_mx, "fp8"), run=MXFP4.size),
)


def _formula(kind: _Kind, names: list[str], in_place: tuple[str, ...]) -> Callable[..., Any]:
    """Gives a formula of these operands, which takes the contract's settings that its epilogue names."""

    def formula(*operands: Value, **settings: Any) -> tuple[Value, ...]:
        results = list(
            (add_norm if "residual" in names else norm)(partial(kind.epilogue, **settings), *operands)
        )
        if in_place:
            x, residual = operands[:2]  # named, since a fault's name quotes the line that writes
            residual[...] = results.pop()
            if "x" in in_place:
                x[...] = results.pop()
        return tuple(results)

    _, *settings = inspect.signature(kind.epilogue).parameters.values()
    positional = (inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names)
    formula.__signature__ = inspect.Signature([*positional, *settings])  # type: ignore[attr-defined]
    return formula


def _operation(kind: _Kind, adds: bool, in_place: tuple[str, ...] = ()) -> Operation:
    tokens = dict.fromkeys(("x", "residual") if adds else ("x",), kp.activations("m", "k"))
    operands = tokens | {"weight": kp.weights("k"), "eps": kp.number(1e-6, 1e-5)}
    declared = kp.operation(operands, multiple_of={"k": kind.run}, in_place=in_place)
    definition = declared(_formula(kind, list(operands), in_place))
    once = (probes.zeros_and_least_eps, probes.weights_of_any_size, probes.tiny_weights)
    own = [
        definition._as_probe(probes.heavy_ends, everywhere=True),
        definition._as_probe(probes.beside_ties(kind.bits), everywhere=True),
        *(definition._as_probe(partial(probes.heavy_ends, eps=eps), name) for name, eps in _EPS.items()),
        *map(definition._as_probe, once),
    ]
    results = [OutputSpec(name) for name in (*kind.results, *["residual"] * adds)]
    name = f"{'add_' * adds}rms_norm{kind.suffix}"
    return definition._built_in(
        [*own, *_DERIVED],
        results,
        name=name,
        faults="norms:norms",
        drafts=True,
        spread_over_rows=("heavy-ends",),
    )


def _operations() -> Iterator[Operation]:
    for kind in _KINDS:
        yield _operation(kind, adds=False)
        written: dict[str, tuple[str, ...]] = {"residual-in-place": ("residual",)}
        written |= {"both-in-place": ("x", "residual")} if kind.epilogue is to_bf16 else {}
        adding = replace(_operation(kind, adds=True), variants=tuple(written))
        forms = {
            variant: replace(_operation(kind, True, names), shape=adding.shape, variants=adding.variants)
            for variant, names in written.items()
        }
        yield replace(adding, forms=forms)


OPERATIONS = tuple(_operations())

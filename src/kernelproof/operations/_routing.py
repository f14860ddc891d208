"""The routers of a mixture of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from kernelproof.oracles._formats import F64
from kernelproof.oracles._routing import by_logits, by_sigmoid, by_softmax

from . import _formula as kp
from ._formula.operands import Operand, size
from ._formula.reference import OutputSpec
from ._formula.shapes import shape_model
from ._operation import Arguments, Numerics, Operation, Reference, Rng

_RESULTS = (OutputSpec("topk_weights", ("token", "slot")), OutputSpec("topk_ids", ("token", "slot")))
_DERIVED = (
    *("ordinary-values", "integers", "outliers", "zeros", "one-sign", "any-magnitude", "unequal-rows"),
    *("small-input", "large-input", "huge-input", "far-from-zero", "far-below-zero"),
)


def _logits_for(scores: np.ndarray, operands: Arguments) -> np.ndarray:
    """Gives logits that rank as these scores from 0.3 to 0.7 do, with the operands' bias if they have one."""
    unbiased = (scores - operands.get("bias", 0.0)).clip(0.01, 0.99)
    return np.log(unbiased / (1 - unbiased))


def _small_bias(operands: Arguments) -> Arguments:
    """Gives the operands' bias within ±1/4, or nothing for a router that has none."""
    return {"bias": np.tanh(operands["bias"].astype(F64)) / 4} if "bias" in operands else {}


def winners_at_the_ends(operands: Arguments, rng: Rng) -> Arguments:
    """Makes the first and the last expert win in turn, with negative scores that lose to padded zeros."""
    scores, bias = rng.uniform(0.3, 0.6, operands["logits"].shape), _small_bias(operands)
    scores[::-2, -1], scores[-2::-3, 0] = 0.7, 0.65
    logits = _logits_for(scores, bias)
    return {"logits": logits, "bias": bias["bias"] - 1} if bias else {"logits": logits - 3}


def near_ties(operands: Arguments, rng: Rng) -> Arguments:
    """Puts the experts on either side of the last chosen place from 2^-7 to 2^-19 apart."""
    (m, experts), bias = operands["logits"].shape, _small_bias(operands)
    places = rng.permuted(np.tile(np.arange(experts), (m, 1)), axis=1) - int(operands["top_k"])
    steps = np.ldexp(1.0, -7 - (np.arange(m)[:, None] + rng.integers(13)) * 5 % 13)
    apart = np.where(np.abs(places + 0.5) < 3, steps * places, np.sign(places) / 32 + places / experts / 16)
    logits = _logits_for(rng.uniform(0.42, 0.58, (m, 1)) - apart, bias)
    logits[rng.integers(2) :: 2] += 0 if bias else 4  # a softmax ignores it, and the gaps move to low bits
    return {"logits": logits, **bias}


def equal_logits(operands: Arguments, rng: Rng) -> Arguments:
    """Makes many experts tie, and in some tokens all of them. Each may be taken only once."""
    logits = rng.integers(-1, 2, operands["logits"].shape) * 1.5
    logits[1::3] = logits[1::3, :1]
    logits[0] = operands["logits"][0]
    return {"logits": logits} | dict.fromkeys(_small_bias(operands), 0.25)


def clustered_winners(operands: Arguments, rng: Rng) -> Arguments:
    """Puts all winners side by side or a fixed step apart, so that they fall to one lane or part of a row."""
    scores, bias = rng.uniform(0.3, 0.5, operands["logits"].shape), _small_bias(operands)
    experts, count, first = scores.shape[1], int(operands["top_k"]), rng.integers(7)
    for token, row in enumerate(scores):
        step = (1, 64, 32, 1, 16, 8, 128)[(first + token) % 7]
        row[(rng.integers(experts) + step * np.arange(count)) % experts] += 0.2
    return {"logits": _logits_for(scores, bias), **bias}


def padded_experts(operands: Arguments, rng: Rng) -> Arguments:
    """Gives the last experts logits of minus infinity, in some rows all but those that must be chosen."""
    (m, experts), count = operands["logits"].shape, int(operands["top_k"])
    real = np.append(count, rng.integers(count, experts + 1, m - 1))[:, None]
    logits = np.where(np.arange(experts) < real, operands["logits"].astype(F64), -np.inf)
    return {"logits": logits} | {name: bias / 64 for name, bias in _small_bias(operands).items()}


def low_logits(operands: Arguments, rng: Rng) -> Arguments:
    """Makes the winners' scores so small that an epsilon beside their total shows."""
    shape = operands["logits"].shape
    return {"logits": rng.standard_normal(shape) - rng.uniform(2.5, 28, (shape[0], 1))}


def _ranks(operands: Arguments, rng: Rng) -> np.ndarray:
    """Gives each token's experts ranks from 0 in a random order. All from the 20th on share the last."""
    m, experts = operands["logits"].shape
    return rng.permuted(np.tile(np.arange(experts), (m, 1)), axis=1).clip(max=19)


def far_above_any_clamp(operands: Arguments, rng: Rng) -> Arguments:
    """Gives logits from 2^120 down to 2^101. They are powers of two, so scaling them is exact."""
    return {"logits": np.ldexp(1.0, 120 - _ranks(operands, rng))}


def far_below_any_mask(operands: Arguments, rng: Rng) -> Arguments:
    """Gives logits from -2^101 down to -2^120, which lose to a padding or a first maximum of -1e30."""
    return {"logits": np.ldexp(-1.0, 101 + _ranks(operands, rng))}


def _with_ties_judged(router: Operation, arguments: Arguments, numerics: Numerics) -> Reference:
    """Gives the reference with tied rows judged too, since a kernel's ids tell which way it took a tie."""
    reference = router.expect(arguments, numerics)
    assert reference.given
    return replace(reference, outputs=reference.given([each.value for each in reference.outputs]))


def _router(name: str, formula: Callable[..., Any], operands: dict[str, Operand], **keys: Any) -> Operation:
    router = kp.operation(operands, **keys)(formula)
    everywhere = (winners_at_the_ends, near_ties, equal_logits, clustered_winners)
    own = [
        *(router._as_probe(each, everywhere=True) for each in everywhere),
        *map(router._as_probe, (padded_experts, low_logits, far_above_any_clamp, far_below_any_mask)),
    ]

    class Routed(shape_model(router._signature)):  # type: ignore[misc]
        @model_validator(mode="after")
        def _has_enough_experts(self) -> Self:
            if self.top_k > self.experts:
                raise ValueError(f"top_k is {self.top_k}, which is more than the {self.experts} experts")
            return self

    built = router._built_in(
        [*own, *_DERIVED], _RESULTS, name=name, shape=Routed, faults="routing:routers", drafts=True
    )
    spread = ("near-ties", "clustered-winners", "low-logits")
    return replace(built, expect=partial(_with_ties_judged, built), spread_over_rows=spread)


_LOGITS, _TOP_K = kp.activations("m", "experts", dtype="f32"), size("top_k")
OPERATIONS = (
    _router(
        "moe_routing",
        by_sigmoid,
        {
            "logits": _LOGITS,
            "bias": kp.weights("experts", dtype="f32"),
            "top_k": _TOP_K,
            "scale": kp.number(1, 3),
        },
    ),
    _router(
        "moe_routing_softmax", by_softmax, {"logits": _LOGITS, "top_k": _TOP_K}, variants=["unnormalized"]
    ),
    _router("moe_routing_gpt_oss", by_logits, {"logits": kp.activations("m", "experts"), "top_k": _TOP_K}),
)

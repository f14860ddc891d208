"""The routers of a mixture of experts: their formulas, and the oracles that call those on arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, F32, FORMATS
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Value

_LEAST_TOTAL = 2.0**-40  # below this, the 1e-20 that some kernels add to a total would show


def by_sigmoid(logits: Value, bias: Value, top_k: np.ndarray, scale: Value) -> tuple[Value, Value]:
    """Chooses by sigmoid plus bias, and weights by the chosen sigmoids over their sum, times the scale."""
    scores = kp.sigmoid(logits)
    ids = kp.topk(scores + bias, int(top_k), ordered=False)
    chosen = kp.gather(scores, ids)
    total = kp.sum(chosen)[:, None]
    return kp.f32(kp.provided(chosen / total * scale, total > _LEAST_TOTAL)), ids


def by_softmax(logits: Value, top_k: np.ndarray, *, variant: str | None) -> tuple[Value, Value]:
    """Chooses by softmax, and weights by the chosen values, over their sum unless `unnormalized`."""
    scores = kp.softmax(logits)
    ids = kp.topk(scores, int(top_k), ordered=False)
    chosen = kp.gather(scores, ids)
    return kp.f32(chosen if variant == "unnormalized" else chosen / kp.sum(chosen)[:, None]), ids


def by_logits(logits: Value, top_k: np.ndarray) -> tuple[Value, Value]:
    """Chooses by logit, and weights by the softmax of the chosen logits."""
    ids = kp.topk(logits, int(top_k), ordered=False)
    return kp.bf16(kp.softmax(kp.gather(logits, ids))), ids


def moe_routing(
    logits: np.ndarray, bias: np.ndarray, top_k: int, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the weights and ids of the experts with the largest sigmoid plus bias, the largest first."""
    logits = check.array("logits", logits, ("M", "E"), F32)
    bias = check.array("bias", bias, logits.shape[1:], F32)
    return _routed(
        by_sigmoid, logits=logits, bias=bias, top_k=top_k, scale=check.scalar("scale", scale, least=TINY)
    )


def moe_routing_softmax(
    logits: np.ndarray, top_k: int, *, normalize: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the largest values of each row's softmax, over their sum with `normalize`, and their ids."""
    formula = partial(by_softmax, variant=None if normalize else "unnormalized")
    return _routed(formula, logits=check.array("logits", logits, ("M", "E"), F32), top_k=top_k)


def moe_routing_gpt_oss(logits: np.ndarray, top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the softmax of each row's largest logits, and their ids."""
    return _routed(by_logits, logits=check.array("logits", logits, ("M", "E"), BF16), top_k=top_k)


def _routed(formula: Callable[..., Any], **operands: Any) -> tuple[np.ndarray, np.ndarray]:
    operands["top_k"] = check.integers("top_k", operands["top_k"], ())
    weights, ids = results_of(formula, FORMATS["e4m3"], **operands)
    return weights, ids

"""Operators that are traced as other operators, where torch has no decomposition or a circular one.

Each takes the arguments of its schema, with 16-bit floats widened to float32.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .recorder import CannotFollow


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() // total.numel())


def _variance_and_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    mean = _mean(x, dim, True)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    return (x - mean).square().sum(dim, keepdim) / count, mean


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if order == math.inf:
        return x.abs().amax(dim or [], keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = x.amax(dim, True)
    return ((x - top).exp().sum(dim, True).log() + top).masked_fill(top == -math.inf, -math.inf)


def _safe_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    """Gives a softmax, with zeros for a row that is all masked."""
    weights = x.softmax(dim)
    return weights.masked_fill(weights.isnan(), 0) if weights.isnan().any() else weights


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    """Replaces NaN and infinities. The dtype's largest value, which is the default, is left unjudged."""
    x = x.masked_fill(x.isnan(), nan or 0)
    for infinity, value in ((math.inf, posinf), (-math.inf, neginf)):
        x = x.masked_fill(x == infinity, math.nan if value is None else value)
    return x


def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, is_causal: bool = False, **rest: Any
) -> tuple[Tensor, Tensor]:
    k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if rest.get("scale") is None else rest["scale"])
    if is_causal:
        logits = logits.masked_fill(torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if rest.get("attn_mask") is not None:
        logits = logits + rest["attn_mask"]
    return _safe_softmax(logits, -1) @ v, _logsumexp(logits, -1)


def _scaled_product(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Any = None, *_: Any
) -> Tensor:
    product = (a.float() @ b.float()) * a_scale * b_scale
    return product if bias is None else product + bias


def _plus_product(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return a @ b * alpha + c * beta if beta else a @ b * alpha


def _product_along(x: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Tensor:
    return reduce(torch.mul, (x.flatten() if dim is None else x).unbind(dim or 0))


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, strides: Any, padding: Any, dilation: Any, *rest: Any
) -> Tensor:
    transposed, _, groups = rest
    if transposed:
        raise CannotFollow("a transposed convolution")
    x, rank = torch.constant_pad_nd(x, [each for each in reversed(padding) for _ in range(2)]), x.dim() - 2
    for axis in range(rank):
        x = x.unfold(2 + axis, (weight.shape[2 + axis] - 1) * dilation[axis] + 1, strides[axis])
        x = x[..., :: dilation[axis]]
    windows = x.unflatten(1, (groups, -1)).flatten(3, 2 + rank).transpose(2, 3).flatten(3)
    result = (weight.unflatten(0, (groups, -1)).flatten(2) @ windows.mT).flatten(1, 2)
    return result if bias is None else result + bias[:, None]


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(x.shape)
    return x.index_put((mask,), source.flatten()[: int(mask.sum())])


def _search(steps: Tensor, x: Any, *, right: bool = False, side: str | None = None, **_: Any) -> Tensor:
    steps, x = steps if steps.dim() == 1 else steps[..., None, :], torch.as_tensor(x)[..., None]
    return (x >= steps if right or side == "right" else x > steps).sum(-1)


def _fraction_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = torch.where(x == 0, 0.5, x.abs()).log2().floor() + 1
    return x * (-exponent).exp2(), exponent


def _complex_copy(a: Tensor, **_: Any) -> Tensor:
    """Copies a complex tensor, which is how torch resolves a conjugate."""
    real, imaginary = torch.view_as_real(a.conj() if a.is_conj() else a).unbind(-1)
    return torch.view_as_complex(torch.stack([real, -imaginary if a.is_conj() else imaginary], -1))


def _complex_product(a: Tensor, b: Any) -> Tensor:
    (p, q), (r, s) = (torch.view_as_real(each).unbind(-1) for each in (a, b))
    return torch.view_as_complex(torch.stack([p * r - q * s, p * s + q * r], -1))


COMPLEX: dict[str, Callable[..., Any]] = {"mul": _complex_product, "clone": _complex_copy}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var_mean": _variance_and_mean,
    "var": lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0].sqrt(),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "aminmax": lambda x, dim=None, keepdim=False: (x.amin(dim), x.amax(dim)),
    "log1p": lambda x: (1 + x).log(),
    "expm1": lambda x: x.exp() - 1,
    "log10": lambda x: x.log2() * math.log10(2),
    "relu": lambda x: x.clamp(min=0),
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "sgn": lambda x: x.sign(),
    "isinf": lambda x: x.abs() == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "count_nonzero": lambda x, dim=None: (x != 0).sum(dim),
    "frexp": _fraction_and_exponent,
    "cumprod": lambda x, dim, **_: torch.stack(list(accumulate(x.unbind(dim), torch.mul)), dim),
    "searchsorted": _search,
    "bucketize": lambda x, steps, **kwargs: _search(steps, x, **kwargs),
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "remainder": lambda a, b: a - torch.div(a, b, rounding_mode="floor") * b,
    "polar": lambda size, angle: torch.view_as_complex(
        torch.stack([size * angle.cos(), size * angle.sin()], -1)
    ),
    "fmax": torch.maximum,
    "fmin": torch.minimum,
    "erfc": lambda x: 1 - x.erf(),
    "_safe_softmax": _safe_softmax,
    "nan_to_num": _nan_to_num,
    "prod": _product_along,
    "masked_scatter": _masked_scatter,
    "convolution": _convolution,
    "dot": lambda a, b: a[None] @ b[:, None],
    "mv": lambda a, b: a @ b[:, None],
    "addmm": _plus_product,
    "baddbmm": _plus_product,
    "_scaled_mm": _scaled_product,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}

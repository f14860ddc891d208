"""Each step of a formula, done soundly in float32 torch."""

from typing import Any

import torch

from kernelproof.kernels._mutants.variant import Step

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def compute(step: Any, fp8: torch.dtype, *inputs: torch.Tensor) -> torch.Tensor:
    if step.op == "round":
        x = inputs[0]
        return (
            x.clamp(-step.detail, step.detail).to(fp8) if step.dtype == "fp8" else x.to(DTYPES[step.dtype])
        ).float()
    return _WITH_DETAIL[step.op](step, *inputs) if step.op in _WITH_DETAIL else _PLAIN[step.op](*inputs)


def _spread(step: Any, scale: torch.Tensor) -> torch.Tensor:
    sides = [(size, side or size) for size, side in zip(*step.detail, strict=True)]
    scale = scale.reshape([(size + side - 1) // side for size, side in sides])
    for axis, (size, side) in enumerate(sides):
        if 1 < side < size:
            scale = scale.repeat_interleave(side, axis).narrow(axis, 0, size)
    return scale


_WITH_DETAIL: dict[str, Any] = {
    "index": lambda step, x: x[step.detail],
    "reshape": lambda step, x: x.reshape(step.shape),
    "transpose": lambda step, x: x.transpose(*step.detail),
    "concatenate": lambda step, *parts: torch.cat(parts, step.detail),
    "spread": _spread,
}
_PLAIN: dict[str, Step] = {
    "operand": lambda x: x.float(),
    "constant": lambda x: x,
    "add": torch.add,
    "negate": torch.neg,
    "multiply": torch.mul,
    "quotient": torch.div,
    "divide": torch.div,
    "absolute": torch.abs,
    "maximum": torch.maximum,
    "greater": lambda a, b: (a > b).float(),
    "where": lambda condition, a, b: torch.where(condition > 0, a, b),
    "dot": lambda x, w: x @ w.mT,
    "sum": lambda x: x.sum(-1),
    "max": lambda x: x.amax(-1),
    **{name: getattr(torch, name) for name in ("exp", "sigmoid", "tanh", "erf", "sqrt", "rsqrt")},
}

"""Each step of a formula, done soundly in float32 torch.

Most kinds name their torch function. Those that need their step's detail are here.
"""

from typing import Any

import numpy as np
import torch

from kernelproof.kernels._mutants import formula_blocks
from kernelproof.kernels._mutants.formula_attention import Attention
from kernelproof.kernels._torch.arithmetic import indexable
from kernelproof.kernels._torch.block_formats import from_e8m0, from_fp4, to_e8m0, to_fp4

# These take FP8 as it is stored, so that a vast cache is never widened.
KEEP_DTYPE = ("operand", "index", "put")


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def compute(step: Any, *inputs: torch.Tensor) -> torch.Tensor:
    """Gives a step's sound result from its inputs."""
    if step.kind.torch:
        return getattr(torch, step.kind.torch)(*inputs).to(inputs[0].dtype)
    return _WITH_DETAIL[step.op](step, *inputs)


def as_returned(x: torch.Tensor, dtype: np.dtype) -> torch.Tensor:
    """Gives values of this dtype as a kernel returns them, with FP4 and E8M0 in bytes."""
    in_bytes = {"float4_e2m1fn": to_fp4, "float8_e8m0fnu": to_e8m0}
    return in_bytes[dtype.name](x) if dtype.name in in_bytes else x.to(torch_dtype(dtype))


def _operand(step: Any, x: torch.Tensor) -> torch.Tensor:
    if str(step.dtype) == "float4_e2m1fn":
        return from_fp4(x)
    if str(step.dtype) == "float8_e8m0fnu":
        return from_e8m0(x)
    return x if step.is_fp8 else x.float()


def _round(step: Any, x: torch.Tensor) -> torch.Tensor:
    return (x.clamp(-step.detail, step.detail) if step.detail else x).to(torch_dtype(step.dtype)).float()


def _spread(step: Any, scale: torch.Tensor) -> torch.Tensor:
    sides = [(size, side or size) for size, side in zip(*step.detail, strict=True)]
    scale = scale.reshape([(size + side - 1) // side for size, side in sides])
    for axis, (size, side) in enumerate(sides):
        if 1 < side < size:
            scale = scale.repeat_interleave(side, axis).narrow(axis, 0, size)
    return scale


def _key(step: Any) -> tuple[Any, ...]:
    return tuple(torch.tensor(each) if isinstance(each, np.ndarray) else each for each in step.detail)


def _put(step: Any, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    result = target.clone()
    indexable(result)[_key(step)] = indexable(source.to(target.dtype))
    return result


_WITH_DETAIL: dict[str, Any] = {
    "operand": _operand,
    "constant": lambda step, x: x,
    "index": lambda step, x: indexable(x)[_key(step)].view(x.dtype),
    "reshape": lambda step, x: x.reshape(step.shape),
    "transpose": lambda step, x: x.transpose(*step.detail),
    "concatenate": lambda step, *parts: torch.cat(parts, step.detail),
    "spread": _spread,
    "strided": lambda step, x: x.flatten().clone().as_strided(step.shape, *step.detail),
    "put": _put,
    "where": lambda step, condition, a, b: torch.where(condition > 0, a, b),
    "provided": lambda step, x, condition: x,
    **dict.fromkeys(("reinterpret", "integer"), lambda step, usual, *_: usual),
    "gather": lambda step, x, index: x.gather(-1, index.long()),
    "scatter": lambda step, target, index, source: target.scatter(-1, index.long(), source),
    "topk": lambda step, x: x.topk(step.shape[-1]).indices.float(),
    "largest": lambda step, x: x.topk(step.shape[-1]).values,
    "round": _round,
    "may_round": lambda step, x: x,
    "may_store": lambda step, x: x,
    "about": lambda step, x: x,
    "cast": lambda step, x: x.trunc(),
    "dot": lambda step, x, w: x @ w.mT,
    **dict.fromkeys(("sum", "atomic_sum"), lambda step, x: x.sum(-1)),
    "cumsum": lambda step, x: x.cumsum(-1),
    "max": lambda step, x: x.amax(-1),
    "softmax": lambda step, x: x.softmax(-1),
    "attention": Attention(),
    **formula_blocks.STEPS,
}

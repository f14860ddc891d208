"""An entry of the catalogue."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from kernelproof.kernels._registry import Kernel, Request

Kind = Literal["sound", "format", "scale", "precision", "indexing", "nonlinear", "state", "vacuous", "own"]
Step = Callable[..., Any]
Needs = Callable[[dict[str, Any]], bool]
ZEROS = "gives zeros"


@dataclass(frozen=True)
class Variant:
    kind: Kind
    name: str
    kernel: Kernel
    needs: Needs = lambda shape: True  # whether it differs from a sound kernel at a shape, given by its keys
    by_value: bool = True  # its outputs depend on its operands' values alone, so that they can identify it


class Change:
    """Steps to replace in a record of steps."""

    def __init__(self, kind: Kind, name: str, needs: Needs = lambda shape: True, **steps: Any) -> None:
        self.kind, self.name, self.needs, self.steps = kind, name, needs, steps


def further(base: Any, changes: Iterable[Change]) -> Iterator[Variant]:
    """Yields the kernels that these changes make of a record of steps. The formula gives the plain one."""
    for change in changes:
        yield Variant(change.kind, change.name, replace(base, **change.steps), change.needs)


@dataclass(frozen=True, kw_only=True)
class CatalogueRequest(Request):
    """What a contract asks of a kernel, with the keys that only the catalogue is told."""

    bits: int  # of the accumulator
    run: int | None
    out_may_be: str | None
    plain: Any  # the formula's sound kernel, from which `changing` makes others


def fp8_dtype(request: Request) -> torch.dtype:
    return torch.float8_e4m3fnuz if request.fmt == "e4m3fnuz" else torch.float8_e4m3fn


def same(x: Any, *rest: Any) -> Any:
    return x


def through(dtype: torch.dtype) -> Step:
    return lambda x, *rest: x.to(dtype).float()


def truncated(x: torch.Tensor, dropped_bits: int = 16) -> torch.Tensor:
    """Gives Float32 without its low bits: bfloat16 toward zero, by default."""
    return (x.contiguous().view(torch.int32) & -(1 << dropped_bits)).view(torch.float32)


def ulps(x: torch.Tensor, count: int) -> torch.Tensor:
    """Gives normal float32 values moved away from zero, by `count` ulps."""
    moved = (x.contiguous().view(torch.int32) + count).view(torch.float32)
    return torch.where((x.abs() > 2.0**-125) & (x.abs() < 2.0**127), moved, x)


def flushed(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < 2.0**-126, x * 0, x)


def divide_wide(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Gives Float32 values that round to FP8 as the float64 quotient does."""
    exact = x.double() / scale.double()
    near = exact.float()
    on_grid = near.view(torch.int32) & 0xFFFF == 0
    return torch.where(
        on_grid & (near != exact), near.nextafter(torch.where(exact > near, 1e38, -1e38)), near
    )


def exp_by_exp2(x: torch.Tensor) -> torch.Tensor:
    return flushed(torch.exp2(x * 1.4426950408889634))


def chain(terms: torch.Tensor) -> torch.Tensor:
    """Sums the last axis one term after another. Torch's own cumulative sum is wider on a CPU."""
    return torch.from_numpy(terms.cpu().numpy().cumsum(axis=-1)[..., -1].copy()).to(terms.device)

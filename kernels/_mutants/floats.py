"""The float32 arithmetic of which faulty and sound steps are made."""

from collections.abc import Callable

import torch


def through(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """Gives a step that rounds its first input to this type, and widens it to float32 again."""
    return lambda x, *rest: x.to(dtype).float()


via_bf16, via_f16 = through(torch.bfloat16), through(torch.float16)


def truncated(x: torch.Tensor, dropped_bits: int = 16) -> torch.Tensor:
    """Gives float32 without its low bits: bfloat16 toward zero, by default."""
    return (x.contiguous().view(torch.int32) & -(1 << dropped_bits)).view(torch.float32)


def ulps(x: torch.Tensor, count: int) -> torch.Tensor:
    """Gives normal float32 values moved away from zero, by `count` ulps."""
    moved = (x.contiguous().view(torch.int32) + count).view(torch.float32)
    return torch.where((x.abs() > 2.0**-125) & (x.abs() < 2.0**127), moved, x)


def flushed(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < 2.0**-126, x * 0, x)


def divide_wide(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Gives float32 values that round to FP8 as the float64 quotient does."""
    exact = x.double() / scale.double()
    near = exact.float()
    on_grid = near.view(torch.int32) & 0xFFFF == 0
    return torch.where(
        on_grid & (near != exact), near.nextafter(torch.where(exact > near, 1e38, -1e38)), near
    )


def exp_by_exp2(x: torch.Tensor) -> torch.Tensor:
    return flushed(torch.exp2(x * 1.4426950408889634))


def sum_in_order(terms: torch.Tensor) -> torch.Tensor:
    """Sums the last axis one term after another. Torch's own cumulative sum is wider on a CPU."""
    return torch.from_numpy(terms.cpu().numpy().cumsum(axis=-1)[..., -1].copy()).to(terms.device)


def tf32(x: torch.Tensor) -> torch.Tensor:
    """Rounds to 11 significant bits, with ties away from zero."""
    return truncated(ulps(x, 1 << 12), 13)


def swap_nibbles(values: torch.Tensor) -> torch.Tensor:
    """Swaps the two values of each byte of FP4."""
    return values.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)

"""The W8A8 GEMMs: what the variants that follow from their formulas leave out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels._accumulators.hopper import run_sums
from kernelproof.kernels._mutants.dot import _keeping, ties_away
from kernelproof.kernels._mutants.variant import (
    CatalogueRequest,
    Change,
    Needs,
    Variant,
    fp8_dtype,
    further,
    through,
    truncated,
    ulps,
)
from kernelproof.kernels._mutants.w8a8_steps import (
    Gemm,
    add_up,
    block_sums,
    in_two_splits,
    picking,
    rescaling,
)
from kernelproof.kernels._validate import BLOCK

_BF16, _F16 = through(torch.bfloat16), through(torch.half)
_pad = torch.nn.functional.pad


def _tf32(x: Tensor) -> Tensor:
    """To 11 significant bits, with ties away from zero."""
    return truncated(ulps(x, 1 << 12), 13)


def _longer_than(k: int) -> Needs:
    return lambda shape: shape["k"] > k


def _on_a_path(when: str, only: Needs, change: Change) -> Change:
    def needs(shape: dict[str, int]) -> bool:
        return only(shape) and change.needs(shape)

    return Change(change.kind, f"{change.name}, {when}", needs, only=only, **change.steps)


def _without_k_tail(tile: int) -> Change:
    return Change(
        "indexing",
        f"K past the last full tile of {tile} is dropped",
        lambda shape: shape["k"] > tile and shape["k"] % tile > 0,
        inputs=_keeping(lambda i, k: (i < k - k % tile) | (k < tile)),
    )


def _sums(request: CatalogueRequest, blocked: bool) -> list[Change]:
    """Which of these are sound depends on the contract's accumulator."""
    on_units = partial(run_sums, least_normal=torch.finfo(fp8_dtype(request)).smallest_normal)
    coarse, long = request.bits < 24, _longer_than(4 * BLOCK)
    changes = [
        Change(
            "sound" if coarse else "precision",
            "sums runs of 128 as Hopper's FP8 tensor cores do",
            _longer_than(0 if coarse else 64),
            parts=partial(on_units, run=BLOCK),
        )
    ]
    if coarse:
        changes.append(
            Change("sound", "sums runs of 128 as Ada's do", parts=partial(on_units, run=BLOCK, step=16))
        )
    steps: dict[str, Any] = {"parts": lambda x, w: on_units(x, w, x.shape[1])}
    name = "accumulates all of K in the FP8 units (fast accumulation)"
    if coarse and not request.run:
        return changes if blocked else [*changes, Change("sound", name, **steps)]
    if blocked:  # the units cannot apply a scale, so each block leaves them
        name = "keeps the scaled sum in the 14 bits of the FP8 units"
        steps = {"total": partial(add_up, carry=partial(truncated, dropped_bits=10))}
    narrow = partial(add_up, carry=partial(truncated, dropped_bits=8))
    return [
        *changes,
        fast := Change("precision", name, long, **steps),
        _on_a_path("past 64 tokens", lambda shape: shape["m"] > 64, fast),
        Change("precision", "accumulates in 16 significant bits", long, total=narrow),
    ]


def _block_scales() -> list[Change]:
    several = _longer_than(BLOCK)

    def tall(shape: dict[str, int]) -> bool:
        return shape["n"] > BLOCK

    def ragged(shape: dict[str, int]) -> bool:
        return tall(shape) and shape["n"] % BLOCK > 0

    def transposed(scales: Tensor) -> Tensor:
        return scales.reshape(scales.shape[::-1]).T

    def padded(scales: Tensor) -> Tensor:
        rows, blocks = scales.shape
        return _pad(scales.flatten(), (0, -blocks % 4 * rows)).view(rows, -1)[:, :blocks]

    along_k = {
        "is the first block's throughout": picking(1, torch.zeros_like),
        "is that of the block before along K": picking(1, lambda i: (i - 1).clamp(min=0)),
        "serves a K tile of 256": picking(1, lambda i: i & ~1),
    }
    return [
        *(Change("scale", f"x_scale {name}", several, x_scales=step) for name, step in along_k.items()),
        *(
            Change("scale", f"weight_scale {name}", several, weight_scales=step)
            for name, step in along_k.items()
        ),
        Change(
            "scale",
            "x_scale is read as column-major",
            lambda s: several(s) and s["m"] > 1,
            x_scales=transposed,
        ),
        Change(
            "scale",
            "weight_scale is read as transposed",
            lambda s: several(s) and tall(s),
            weight_scales=transposed,
        ),
        Change(
            "scale",
            "rows of weight_scale are read as padded to four",
            lambda shape: tall(shape) and shape["k"] % (4 * BLOCK) > 0,
            weight_scales=padded,
        ),
        Change(
            "scale",
            "one weight_scale serves an N tile of 256",
            tall,
            scale_rows=lambda r, count: r // 256 * 2,
        ),
        Change(
            "indexing",
            "a ragged last block of N takes the scale of the block before",
            ragged,
            scale_rows=lambda rows, count: (rows // BLOCK).clamp(max=len(rows) // BLOCK - 1),
        ),
        Change(
            "indexing",
            "N is shared evenly among the blocks",
            lambda shape: tall(shape) and -shape["n"] % BLOCK >= -(-shape["n"] // BLOCK),
            scale_rows=lambda rows, count: rows // -(-len(rows) // count),
        ),
        Change("nonlinear", "rescales its sum by the ratio of two scales", several, total=rescaling),
        Change("precision", "sums of 128 are rounded to tf32", parts=lambda x, w: _tf32(block_sums(x, w))),
    ]


def _row_scales() -> list[Change]:
    def swapped(by_token: Tensor, by_row: Tensor) -> Tensor:
        m, n = by_token.shape[1], by_row.shape[2]
        return by_row.flatten().repeat(-(-m // n))[:m, None] * by_token.flatten().repeat(-(-n // m))[:n]

    return [
        Change("scale", "the two scales are swapped", lambda s: s["m"] > 1 or s["n"] > 1, combine=swapped),
        Change(
            "precision",
            "the sum is rounded to bf16 before its scales",
            total=lambda p, s: _BF16(p.sum(0)) * s[0],
        ),
        Change(
            "precision",
            "the sum is rounded to tf32 before its scales",
            total=lambda p, s: _tf32(p.sum(0)) * s[0],
        ),
        *map(_without_k_tail, (16, 32, 128)),
    ]


def _gemms(blocked: bool, request: CatalogueRequest, device: str) -> Iterator[Variant]:
    several = _longer_than(BLOCK)
    splits = Change("precision", "split-K parts are rounded to bf16", several, total=in_two_splits)
    in_bf16 = Change("scale", "the scales' product is held in bf16", combine=lambda a, b: _BF16(a * b))
    changes = [
        *_sums(request, blocked),
        *(_block_scales() if blocked else _row_scales()),
        ties_away("the result"),
        Change("precision", "the result rounds twice, through f16", store=_F16),
        Change(
            "precision",
            "sums of 128 are rounded to bf16",
            several,
            parts=lambda x, w: _BF16(block_sums(x, w)),
        ),
        Change("precision", "sums of 128 are held in f16", parts=lambda x, w: _F16(block_sums(x, w))),
        splits,
        _on_a_path("from K of 4096", _longer_than(4095), splits),
        in_bf16,
        _on_a_path("for one token", lambda shape: shape["m"] == 1, in_bf16),
        _on_a_path("past 1024 channels", lambda shape: shape["n"] > 1024, in_bf16),
        Change("scale", "the scales' product is held in f16", combine=lambda a, b: _F16(a * b)),
        Change(
            "scale", "scales keep 16 significant bits", combine=lambda a, b: truncated(a, 8) * truncated(b, 8)
        ),
        Change("scale", "x_scale is applied twice", x_scales=torch.square),
        Change("scale", "x_scale is clamped to 1e-10", x_scales=lambda s: s.clamp(min=1e-10)),
        Change(
            "scale",
            "an x_scale of 0 is taken for 1",
            lambda s: s["m"] > 1,
            x_scales=lambda s: s.where(s != 0, 1),
        ),
        Change("scale", "divides by weight_scale", weight_scales=torch.reciprocal),
        Change(
            "scale",
            "every token takes the first one's scale",
            lambda s: s["m"] > 1,
            x_scales=picking(0, torch.zeros_like),
        ),
        Change(
            "indexing",
            "x_scale wraps after 64 tokens",
            lambda s: s["m"] > 64,
            x_scales=picking(0, lambda i: i % 64),
        ),
        Change(
            "indexing",
            "tokens past the 16th repeat it",
            lambda s: s["m"] > 16,
            inputs=picking(0, lambda i: i.clamp(max=15)),
        ),
        Change(
            "indexing",
            "one column in the middle of K is dropped",
            several,
            inputs=_keeping(lambda i, k: i != k // 3),
        ),
        *map(_without_k_tail, (256, 2048)),
    ]
    return further(Gemm(), [Change("sound", "scales each run's sum by the product of both scales"), *changes])


gemm_w8a8, gemm_w8a8_block = partial(_gemms, False), partial(_gemms, True)

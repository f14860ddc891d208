"""The matrix products: the faults that are not derived from their formulas."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from kernelproof.kernels._accumulators.hopper import run_sums
from kernelproof.kernels._mutants import gemm_steps as steps
from kernelproof.kernels._mutants.floats import flushed, sum_in_order, tf32, truncated, via_bf16, via_f16
from kernelproof.kernels._mutants.gemm_steps import Gemm, add_up, block_sums, keeping, picking
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Change, Mutant, with_changes
from kernelproof.kernels._mutants.needs import Needs, both, more_than, ragged
from kernelproof.kernels._validate import BLOCK, GROUP

Scales = Literal["rows", "groups"] | None  # what shares a scale of the weights
_IN_16_BITS = partial(add_up, carry=partial(truncated, dropped_bits=8))


BF16_SPLITS = Change(
    "precision", "split-K parts are rounded to bf16", more_than(k=BLOCK), total=steps.in_two_splits
)
SEVEN_SPLITS = Change("sound", "sums in 7 splits, the last first", of_dequantized=steps.in_seven_splits)


def only_where(when: str, only: Needs, change: Change) -> Change:
    """Gives a fault that lies only on the code path for some sizes."""
    return Change(change.kind, f"{change.name}, {when}", both(only, change.needs), only=only, **change.steps)


def rescaling_by_ratios(run: int) -> Change:
    return Change(
        "nonlinear", "rescales its sum by the ratio of two scales", more_than(k=run), total=steps.rescaling
    )


def _without_k_tail(tile: int) -> Change:
    return Change(
        "indexing",
        f"K past the last full tile of {tile} is dropped",
        ragged(tile),
        inputs=keeping(lambda i, k: (i < k - k % tile) | (k < tile)),
    )


def ties_away(what: str) -> Change:
    """Gives the fault of a step `store`, which rounds float32 to bfloat16."""

    def away(y: Tensor) -> Tensor:
        return truncated((y.contiguous().view(torch.int32) + 0x8000).view(torch.float32))

    return Change("precision", f"{what} rounds ties away from zero", store=away)


def of_any_product(rounded: str, run: int) -> list[Change]:
    """Gives the changes that suit every product. `rounded` is its name for the sum that it rounds."""
    long = more_than(k=BLOCK)
    return [
        Change("sound", "scales the sum of each run"),
        ties_away(rounded),
        Change("precision", f"{rounded} rounds twice, through f16", long, store=via_f16),
        Change(
            "precision", f"sums of {run} are rounded to bf16", long, parts=lambda *a: via_bf16(block_sums(*a))
        ),
        BF16_SPLITS,
        Change(
            "indexing",
            "one column in the middle of K is dropped",
            long,
            inputs=keeping(lambda i, k: i != k // 3),
        ),
        Change(
            "indexing",
            "rows past the 16th repeat it",
            more_than(m=16),
            inputs=picking(0, lambda i: i.clamp(max=15)),
        ),
        *map(_without_k_tail, (16, 32, 64, 128, 256, 2048)),
    ]


def _of_scales(scale: str, step: str) -> list[Change]:
    """Gives the faults of scales. Some are in the operand named `scale`, which the step `step` reads."""
    misread: dict[str, Any] = {
        "is applied twice": {step: torch.square},
        "is clamped to 1e-10": {step: lambda s: s.clamp(min=1e-10)},
    }
    return [
        *(Change("scale", f"{scale} {words}", **how) for words, how in misread.items()),
        Change("scale", "each run's scale is held in f16", combine=lambda a, b: via_f16(a * b)),
        Change(
            "scale", "scales keep 16 significant bits", combine=lambda a, b: truncated(a, 8) * truncated(b, 8)
        ),
    ]


def along_k(scale: str, step: str, run: int, has_rows: Needs) -> list[Change]:
    """Gives the faults of scales that change from one run of K to the next."""
    several = more_than(k=run)
    misread = {
        "is the first block's throughout": (several, picking(1, torch.zeros_like)),
        "is that of the block before along K": (several, picking(1, lambda i: (i - 1).clamp(min=0))),
        f"serves a K tile of {2 * run}": (several, picking(1, lambda i: i & ~1)),
        "is read as transposed": (lambda s: several(s) and has_rows(s), lambda s: s.reshape(s.shape[::-1]).T),
    }
    return [
        Change("scale", f"{scale} {words}", needs, **{step: how}) for words, (needs, how) in misread.items()
    ]


def _rounded_before_scales(name: str, rounding: Any) -> Change:
    return Change(
        "precision",
        f"the sum is rounded to {name} before it is scaled",
        total=lambda p, s: rounding(p.sum(0)) * s[0],
    )


def of_bf16_activations(device: str, rounded: str, scales: Scales) -> list[Change]:
    changes = [
        *of_any_product(rounded, GROUP),
        Change("sound", "sums one term after another", of_dequantized=steps.term_by_term(sum_in_order)),
        SEVEN_SPLITS,
        Change(
            "sound",
            "sums in float64, flushes subnormals and gives -0 for 0",
            inputs=flushed,
            parts=lambda x, w, run: block_sums(x.double(), w.double(), run),
            store=lambda y: -flushed((0 - y).bfloat16().float()),
        ),
        Change("precision", "accumulates in 16 significant bits", more_than(k=BLOCK), total=_IN_16_BITS),
        Change(
            "precision",
            "products are rounded to bf16",
            of_dequantized=steps.term_by_term(lambda t: via_bf16(t).sum(1)),
        ),
        Change("precision", "activations pass through f16", inputs=via_f16),
    ]
    if device != "cpu":
        on_units = partial(steps.on_matrix_units, all_at_once=scales != "groups")
        changes.append(Change("sound", "sums on the matrix units", parts=on_units))
    if scales is None:
        return [*changes, Change("precision", "weights pass through f16", decode=via_f16)]
    return [
        *changes,
        *_of_scales("scale", "weight_scales"),
        Change("scale", "scale is the row before's", more_than(n=1), weight_scales=lambda s: s.roll(1, 0)),
        *(
            along_k("scale", "weight_scales", GROUP, more_than(n=1))
            if scales == "groups"
            else [_rounded_before_scales("bf16", via_bf16)]
        ),
    ]


def _in_fp8_units(request: CatalogueRequest, blocked: bool) -> list[Change]:
    """Gives the ways to sum in FP8 matrix units. The contract's accumulator decides which are sound."""
    on_units = partial(run_sums, least_normal=torch.finfo(request.fp8).smallest_normal)
    coarse, long = request.bits < 24, more_than(k=4 * BLOCK)
    name = "sums runs of 128 as Hopper's FP8 tensor cores do"
    changes = [
        Change("sound" if coarse else "precision", name, more_than(k=0 if coarse else 64), parts=on_units)
    ]
    if coarse:
        changes.append(Change("sound", "sums runs of 128 as Ada's do", parts=partial(on_units, step=16)))
    how: dict[str, Any] = {"parts": lambda x, w, run: on_units(x, w, x.shape[1])}
    name = "accumulates all of K in the FP8 units (fast accumulation)"
    if coarse and not request.run:
        return changes if blocked else [*changes, Change("sound", name, **how)]
    if blocked:  # the units cannot apply a scale, so each block leaves them
        name = "keeps the scaled sum in the 14 bits of the FP8 units"
        how = {"total": partial(add_up, carry=partial(truncated, dropped_bits=10))}
    return [
        *changes,
        fast := Change("precision", name, long, **how),
        only_where("past 64 tokens", more_than(m=64), fast),
        Change("precision", "accumulates in 16 significant bits", long, total=_IN_16_BITS),
    ]


def _of_w8a8(request: CatalogueRequest, blocked: bool) -> list[Change]:
    in_bf16 = Change("scale", "the scales' product is held in bf16", combine=lambda a, b: via_bf16(a * b))
    batched = more_than(m=1)
    return [
        *of_any_product("the result", BLOCK),
        *_of_scales("x_scale", "x_scales"),
        *_in_fp8_units(request, blocked),
        Change("precision", "sums of 128 are held in f16", parts=lambda *a: via_f16(block_sums(*a))),
        only_where("from K of 4096", more_than(k=4095), BF16_SPLITS),
        in_bf16,
        only_where("for one token", lambda shape: shape["m"] == 1, in_bf16),
        only_where("past 1024 channels", more_than(n=1024), in_bf16),
        Change("scale", "an x_scale of 0 is taken for 1", batched, x_scales=lambda s: s.where(s != 0, 1)),
        Change("scale", "divides by weight_scale", weight_scales=torch.reciprocal),
        Change(
            "scale", "every token takes the first one's scale", batched, x_scales=picking(0, torch.zeros_like)
        ),
        Change(
            "indexing",
            "x_scale wraps after 64 tokens",
            more_than(m=64),
            x_scales=picking(0, lambda i: i % 64),
        ),
    ]


def gemm_w8a8(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    def swapped(by_token: Tensor, by_row: Tensor) -> Tensor:
        m, n = by_token.shape[1], by_row.shape[2]
        return by_row.flatten().repeat(-(-m // n))[:m, None] * by_token.flatten().repeat(-(-n // m))[:n]

    changes = [
        Change("scale", "the two scales are swapped", lambda s: s["m"] > 1 or s["n"] > 1, combine=swapped),
        _rounded_before_scales("bf16", via_bf16),
        _rounded_before_scales("tf32", tf32),
    ]
    return with_changes(Gemm(), [*_of_w8a8(request, blocked=False), *changes])


def gemm_w8a8_block(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    tall = more_than(n=BLOCK)
    changes = [
        *along_k("x_scale", "x_scales", BLOCK, more_than(m=1)),
        *along_k("weight_scale", "weight_scales", BLOCK, tall),
        Change(
            "scale",
            "rows of weight_scale are read as padded to four",
            lambda shape: tall(shape) and shape["k"] % (4 * BLOCK) > 0,
            weight_scales=steps.with_padded_rows,
        ),
        Change(
            "scale", "one weight_scale serves an N tile of 256", tall, scale_rows=lambda r, _: r // 256 * 2
        ),
        Change(
            "indexing",
            "a ragged last block of N takes the scale of the block before",
            ragged(BLOCK, "n"),
            scale_rows=lambda rows, count: (rows // BLOCK).clamp(max=len(rows) // BLOCK - 1),
        ),
        Change(
            "indexing",
            "N is shared evenly among the blocks",
            lambda shape: tall(shape) and -shape["n"] % BLOCK >= -(-shape["n"] // BLOCK),
            scale_rows=lambda rows, count: rows // -(-len(rows) // count),
        ),
        rescaling_by_ratios(BLOCK),
        Change("precision", "sums of 128 are rounded to tf32", parts=lambda *a: tf32(block_sums(*a))),
    ]
    return with_changes(Gemm(), [*_of_w8a8(request, blocked=True), *changes])

"""The FP4 GEMMs: the faults that are not derived from their formulas."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from kernelproof.kernels._mutants import gemm_steps as steps
from kernelproof.kernels._mutants.floats import flushed, tf32, truncated, via_bf16, via_f16
from kernelproof.kernels._mutants.gemm_steps import add_up, block_sums, picking
from kernelproof.kernels._mutants.gemms import (
    BF16_SPLITS,
    SEVEN_SPLITS,
    along_k,
    of_any_product,
    only_where,
    rescaling_by_ratios,
)
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Change, Mutant, Step, same, with_changes
from kernelproof.kernels._mutants.needs import Needs, always, more_than
from kernelproof.kernels._torch.block_formats import FP4_MAGNITUDES, from_scales

_SUMS_AT_ONCE = 1 << 21


def _decoder(*magnitudes: float, negative_zero: float = -0.0) -> Step:
    table = torch.tensor([*magnitudes, negative_zero, *(-each for each in magnitudes[1:])])
    return lambda nibbles: table.to(nibbles.device)[nibbles]


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()


@dataclass(frozen=True)
class Fp4Gemm:
    """Sums the products of each block's codes, and then scales and adds those sums."""

    x_nibbles: Step = _nibbles
    weight_nibbles: Step = _nibbles
    decode: Step = _decoder(*FP4_MAGNITUDES)
    inputs: Step = same  # the values of x's codes
    read_scales: Step = from_scales
    x_scales: Step = same  # [M, blocks]
    weight_scales: Step = same  # [N, blocks]
    combine: Step = torch.mul  # the scales [blocks, M, 1] and [blocks, 1, N]
    parts: Step = block_sums  # [blocks, M, N], unscaled
    total: Step = lambda parts, scales: (parts * scales).sum(0)
    of_dequantized: Step | None = None  # in place of those three, takes the scaled x and weights
    with_alpha: Step = torch.mul
    store: Step = via_bf16
    only: Needs = always  # the sizes at which the steps are these, and not the defaults

    def __call__(
        self, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, alpha: float = 1.0
    ) -> Tensor:
        (m, blocks), k = x_scale.shape, 2 * x.shape[1]
        if not self.only({"m": m, "n": len(weight), "k": k}):
            return Fp4Gemm()(x, weight, x_scale, weight_scale, alpha)
        tokens, size = self.inputs(self.decode(self.x_nibbles(x))), k // blocks
        weights = self.decode(self.weight_nibbles(weight))
        by_token = self.x_scales(self.read_scales(x_scale.contiguous()))
        by_row = self.weight_scales(self.read_scales(weight_scale.contiguous()))
        height, sums = max(_SUMS_AT_ONCE // (m * blocks), 1), []
        for w, s in zip(weights.split(height), by_row.split(height), strict=True):
            if self.of_dequantized:
                left, right = (a * b.repeat_interleave(size, 1) for a, b in ((tokens, by_token), (w, s)))
                sums.append(self.of_dequantized(left, right))
            else:
                both = self.combine(by_token.T[..., None], s.T[:, None])
                sums.append(self.total(self.parts(tokens, w, size), both))
        return self.store(self.with_alpha(torch.cat(sums, 1), tokens.new_tensor(alpha))).bfloat16()


def _as_swizzled(scales: Tensor) -> Tensor:
    """Reads plain scales at the offsets of NVIDIA's 128 × 4 tiles, wrapped into the matrix."""
    rows, columns = (torch.arange(each, device=scales.device) for each in scales.shape)
    rows, width = rows[:, None], len(columns) + -len(columns) % 4
    tile = rows // 128 * 128 * width + columns // 4 * 512
    return scales.flatten()[(tile + rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4) % scales.numel()]


def _with_the_next_rows_first(scales: Tensor) -> Tensor:
    """Adds zero times the next row's first scale, as a K tail does that masks its codes alone."""
    return scales + 0 * scales[:, :1].roll(-1, 0) if scales.shape[1] % 4 else scales


def _of_codes() -> list[Change]:
    def halves(packed: Tensor) -> Tensor:
        return _nibbles(packed).unflatten(1, (-1, 8, 2)).transpose(2, 3).flatten(1)

    tables = {
        "codes are read as integers": _decoder(*(each / 2 for each in range(8))),
        "the largest code is read as 5": _decoder(*FP4_MAGNITUDES[:-1], 5),
        "the subnormal code gets a leading one": _decoder(0, 0.75, *FP4_MAGNITUDES[2:]),
        "the code of -0 is read as -0.5": _decoder(*FP4_MAGNITUDES, negative_zero=-0.5),
    }
    return [
        *(Change("format", name, decode=decode) for name, decode in tables.items()),
        Change("format", "a byte of the weights is read as columns 8 apart", weight_nibbles=halves),
        Change("format", "x's high nibbles lose their sign", x_nibbles=lambda x: _nibbles(x & 0x7F)),
    ]


def _of_scales(scale: str, rows: str, size: int) -> list[Change]:
    """Gives the faults in reading the operand named `scale`, whose rows have the dimension `rows`."""
    several, blocks = more_than(**{rows: 1}), more_than(k=size)

    def is_ragged(shape: dict[str, int]) -> bool:
        return several(shape) and shape["k"] % (4 * size) > 0

    misread = {
        "is the row before's": (several, lambda s: s.roll(1, 0)),
        "wraps after 128 rows": (more_than(**{rows: 128}), picking(0, lambda i: i % 128)),
        "has rows 16 apart swapped": (
            more_than(**{rows: 31}),
            picking(0, lambda i: (i ^ 16).clamp(max=len(i) - 1)),
        ),
        "is read as swizzled": (several, _as_swizzled),
        "is read with its rows padded to four": (is_ragged, steps.with_padded_rows),
        "is read unmasked past the end of K": (is_ragged, _with_the_next_rows_first),
        "has the middle two of each four blocks swapped": (
            more_than(k=2 * size),
            picking(1, lambda i: (i & ~3 | (i & 1) << 1 | i >> 1 & 1).clamp(max=len(i) - 1)),
        ),
        "wraps after 256 blocks": (more_than(k=256 * size), picking(1, lambda i: i % 256)),
        "is that of the block before in a ragged last tile": (
            lambda shape: blocks(shape) and shape["k"] % (4 * size) == size,
            picking(1, lambda i: i.clamp(max=max(len(i) - 1 - (len(i) % 4 == 1), 0))),
        ),
    }
    step = f"{scale}s"
    return [
        *along_k(scale, step, size, several),
        *(
            Change("scale", f"{scale} {words}", needs, **{step: how})
            for words, (needs, how) in misread.items()
        ),
    ]


def _of_any_fp4_product(size: int) -> list[Change]:
    long, batched = more_than(k=4 * size), more_than(m=1)
    narrow_blocks = Change(
        "precision", "a block's sum is held in f16", parts=lambda *a: via_f16(block_sums(*a))
    )
    return [
        *of_any_product("the result", size),
        *_of_codes(),
        *_of_scales("x_scale", "m", size),
        *_of_scales("weight_scale", "n", size),
        Change("sound", "dequantizes to bf16 first", of_dequantized=lambda x, w: via_bf16(x) @ via_bf16(w).T),
        SEVEN_SPLITS,
        Change("sound", "flushes subnormal scales and their products", combine=_flushed_product),
        narrow_blocks,
        only_where("for one token", lambda shape: shape["m"] == 1, narrow_blocks),
        only_where("past 64 tokens", more_than(m=64), narrow_blocks),
        only_where("from K of 4096", more_than(k=4095), BF16_SPLITS),
        Change("precision", "the sum is rounded to tf32", long, total=lambda *a: tf32(add_up(*a))),
        Change(
            "precision",
            "accumulates in 19 significant bits",
            long,
            total=partial(add_up, carry=partial(truncated, dropped_bits=5)),
        ),
        Change("scale", "a scale byte of 0 is taken for 1", read_scales=_with_byte_as(0, 1.0)),
        Change(
            "scale", "a NaN scale is taken for 0", batched, read_scales=lambda s: from_scales(s).nan_to_num()
        ),
    ]


def _flushed_product(a: Tensor, b: Tensor) -> Tensor:
    return flushed(flushed(a) * flushed(b))


def _with_byte_as(byte: int, value: float) -> Step:
    return lambda stored: from_scales(stored).where(stored.view(torch.uint8) != byte, value)


def _shifted(exponents: Tensor) -> Tensor:
    """Moves a biased exponent into float32's field, which makes 0 a zero and 255 infinite."""
    return (exponents.int() << 23).view(torch.float32)


def gemm_mxfp4(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    changes = [
        Change("sound", "shifts a scale's byte into a float32", read_scales=_shifted),
        Change("sound", "decodes a scale by exp2", read_scales=lambda s: torch.exp2(s.float() - 127)),
        Change("scale", "scale bytes are read as signed", read_scales=lambda s: from_scales(s) * (s < 128)),
        Change("scale", "a scale byte of 254 is taken for NaN", read_scales=_with_byte_as(254, torch.nan)),
        Change("scale", "scales are clamped to 2^-120", read_scales=lambda s: from_scales(s.clamp(min=7))),
        Change("scale", "scales are held in f16", read_scales=lambda s: via_f16(from_scales(s))),
        Change(
            "scale",
            "the sum of two exponents wraps in 8 bits",
            read_scales=Tensor.int,
            combine=lambda a, b: _shifted(a + b - 127 & 255).where((a < 255) & (b < 255), torch.nan),
        ),
        Change(
            "scale",
            "the NaN scale 255 is taken for 2^128",
            read_scales=Tensor.float,
            combine=lambda a, b: torch.exp2(a + b - 254),
        ),
        Change("precision", "dequantizes to f16", of_dequantized=lambda x, w: via_f16(x) @ via_f16(w).T),
        rescaling_by_ratios(32),
    ]
    changes = [*_of_any_fp4_product(32), *changes]
    if request.variant == "bf16-splits":  # whose own roundings hide finer ones
        changes = [each for each in changes if each.kind != "precision"]
        for splits in (2, 16):
            changes.append(
                Change("sound", f"adds {splits} splits in bf16", total=partial(_by_atomics, splits))
            )
    return with_changes(Fp4Gemm(), changes)


def _by_atomics(splits: int, parts: Tensor, scales: Tensor) -> Tensor:
    """Adds the splits from the last to the first. Each has whole tiles of 8 blocks."""
    sums = [via_bf16(each.sum(0)) for each in (parts * scales).split(-(-len(parts) // (8 * splits)) * 8)]
    return reduce(lambda total, each: via_bf16(total + each), reversed(sums))


def gemm_nvfp4(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    def of_alpha(change: Step) -> Step:
        return lambda sums, alpha: sums * change(alpha)

    changes = [
        Change("sound", "dequantizes to f16 first", of_dequantized=lambda x, w: via_f16(x) @ via_f16(w).T),
        Change("scale", "divides by alpha", with_alpha=torch.div),
        Change("scale", "alpha is held in bf16", with_alpha=of_alpha(via_bf16)),
        Change("scale", "alpha keeps 16 bits", with_alpha=of_alpha(lambda a: truncated(a, 8))),
        Change("scale", "alpha is clamped to 1e-10", with_alpha=of_alpha(lambda a: a.clamp(min=1e-10))),
        Change("scale", "scales are raised to 2^-6", read_scales=lambda s: s.float().clamp(min=2.0**-6)),
        Change("scale", "scales saturate at 240", read_scales=lambda s: s.float().clamp(max=240)),
        Change("scale", "the scales' product is held in f16", combine=lambda a, b: via_f16(a * b)),
        Change(
            "precision", "the sum is rounded to bf16 before alpha", with_alpha=lambda y, a: via_bf16(y) * a
        ),
        Change(
            "precision",
            "dequantizes to E4M3",
            of_dequantized=lambda x, w: _in_e4m3(x) @ _in_e4m3(w).T,
        ),
    ]
    return with_changes(Fp4Gemm(), [*_of_any_fp4_product(16), *changes])


def _in_e4m3(x: Tensor) -> Tensor:
    return (x / 8).to(torch.float8_e4m3fn).float() * 8

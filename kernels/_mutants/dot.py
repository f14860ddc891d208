"""The dot product inside the GEMMs, the latent tail and the MLA gate: the faults that are not derived."""

from dataclasses import dataclass
from functools import partial, reduce

import torch

from kernelproof.kernels._mutants.variant import Change, Step, chain, flushed, same, through, truncated

_BLOCK = 64
_pad = torch.nn.functional.pad


def _scaled(w: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (w.view(*scale.shape, -1) * scale[..., None]).view(w.shape)


def _blocks(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Unscaled sums [blocks, M, N] of 64 columns each."""
    x, w = (_pad(each, (0, -each.shape[1] % _BLOCK)).view(len(each), -1, _BLOCK) for each in (x, w))
    return x.transpose(0, 1) @ w.permute(1, 2, 0)


def _by_blocks(
    x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor, part: Step = same, carry: Step = same
) -> torch.Tensor:
    parts = part(_blocks(x, w)) * scale.T[:, None]
    return reduce(lambda total, each: carry(total + each), parts.unbind())


def _in_splits(
    x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor, count: int, part: Step = same
) -> torch.Tensor:
    pairs = zip(x.chunk(count, 1), _scaled(w, scale).chunk(count, 1), strict=True)
    return reduce(torch.add, [part(left @ right.T) for left, right in pairs][::-1])


def _term_by_term(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor, add: Step) -> torch.Tensor:
    weights = _scaled(w, scale)
    return torch.stack([add(token * weights) for token in x])


def _on_matrix_units(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    pairs = zip(x.bfloat16().chunk(scale.shape[1], 1), w.bfloat16().chunk(scale.shape[1], 1), strict=True)
    parts = [torch.mm(left, right.T, out_dtype=torch.float32) for left, right in pairs]
    return (torch.stack(parts) * scale.T[:, None]).sum(0)


@dataclass(frozen=True)
class Dot:
    inputs: Step = same
    decode: Step = torch.Tensor.float
    scales: Step = same
    total: Step = lambda x, w, scale: x @ _scaled(w, scale).T
    store: Step = through(torch.bfloat16)

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Float32 values of bf16(x · Wᵀ)."""
        ones = torch.ones(len(weight), 1, device=x.device)
        scale = self.scales(ones if scale is None else scale.reshape(len(weight), -1))
        x, rows = self.inputs(x.float()), max((1 << 21) // weight.shape[1], 1)
        pairs = zip(weight.split(rows), scale.split(rows), strict=True)
        return self.store(torch.cat([self.total(x, self.decode(w).contiguous(), s) for w, s in pairs], 1))


def sound_dots(device: str) -> list[Change]:
    changes = [
        Change("sound", "sums one term after another", total=partial(_term_by_term, add=chain)),
        Change("sound", "sums in 7 splits, the last first", total=partial(_in_splits, count=7)),
        Change("sound", "scales partial sums", total=_by_blocks),
        Change(
            "sound",
            "sums in float64, flushes subnormals and gives -0 for 0",
            inputs=flushed,
            total=lambda x, w, scale: x.double() @ _scaled(w.double(), scale.double()).T,
            store=lambda y: -flushed((0 - y).bfloat16().float()),
        ),
    ]
    if device != "cpu":
        changes.append(Change("sound", "sums on the matrix units", total=_on_matrix_units))
    return changes


def _keeping(kept: Step) -> Step:
    """Zeroes the columns of x that a kernel never reads."""
    return lambda x: x * kept(torch.arange(x.shape[1], device=x.device), x.shape[1])


def _without_k_tail(tile: int) -> Change:
    return Change(
        "indexing",
        f"K past the last full tile of {tile} is dropped",
        lambda shape: shape["k"] % tile > 0,
        inputs=_keeping(lambda i, k: i < k - k % tile),
    )


def ties_away(what: str) -> Change:
    """Gives the fault of a step that rounds float32 to bfloat16."""

    def away(y: torch.Tensor) -> torch.Tensor:
        return truncated((y.contiguous().view(torch.int32) + 0x8000).view(torch.float32))

    return Change("precision", f"{what} rounds ties away from zero", store=away)


def dot_faults(dtype: torch.dtype | None, grouped: bool, rounded: str) -> list[Change]:
    """`rounded` is what the operation calls the rounding of its sum."""
    bf16, f16, plain = through(torch.bfloat16), through(torch.half), Dot.total

    def long(shape: dict[str, int]) -> bool:
        return shape["k"] > 2 * _BLOCK

    changes = [
        ties_away(rounded),
        Change("precision", f"{rounded} rounds twice, through f16", long, store=lambda y: bf16(f16(y))),
        Change(
            "precision",
            "accumulates in 16 significant bits",
            long,
            total=partial(_by_blocks, carry=partial(truncated, dropped_bits=8)),
        ),
        Change("precision", "sums of 64 are rounded to bf16", long, total=partial(_by_blocks, part=bf16)),
        Change(
            "precision",
            "split-K parts are rounded to bf16",
            long,
            total=partial(_in_splits, count=2, part=bf16),
        ),
        Change(
            "precision",
            "products are rounded to bf16",
            total=partial(_term_by_term, add=lambda t: bf16(t).sum(1)),
        ),
        Change("precision", "activations pass through f16", inputs=f16),
        Change(
            "indexing",
            "one column in the middle of K is dropped",
            long,
            inputs=_keeping(lambda i, k: i != k // 3),
        ),
        Change(
            "indexing",
            "K past the last full tile of 2048 is dropped",
            lambda shape: shape["k"] > 2048 and shape["k"] % 2048 > 0,
            inputs=_keeping(lambda i, k: (i < k - k % 2048) | (k < 2048)),
        ),
        *map(_without_k_tail, (32, 64, 128, 256)),
        Change(
            "indexing",
            "rows past the 16th repeat it",
            lambda shape: shape["m"] > 16,
            inputs=lambda x: x[torch.arange(len(x), device=x.device).clamp(max=15)],
        ),
    ]
    if dtype is None:
        return [*changes, Change("precision", "weights pass through f16", decode=f16)]
    changes += [
        Change("scale", "scale is applied twice", scales=torch.square),
        Change("scale", "scale is held in f16", scales=f16),
        Change("scale", "scale keeps 16 significant bits", scales=partial(truncated, dropped_bits=8)),
        Change("scale", "scale is clamped to 1e-10", scales=lambda s: s.clamp(min=1e-10)),
        Change(
            "scale", "scale is the row before's", lambda shape: shape["n"] > 1, scales=lambda s: s.roll(1, 0)
        ),
    ]
    if not grouped:
        return [
            *changes,
            Change(
                "precision",
                "the sum is rounded to bf16 before its scale",
                total=lambda x, w, scale: bf16(plain(x, w, torch.ones_like(scale))) * scale.T,
            ),
        ]
    return [
        *changes,
        Change(
            "scale",
            "one scale serves a K tile of 128",
            lambda shape: shape["k"] > _BLOCK,
            scales=lambda s: s[:, torch.arange(s.shape[1], device=s.device) & ~1],
        ),
        Change(
            "scale",
            "scales are read as if transposed",
            lambda shape: shape["k"] > _BLOCK and shape["n"] > 1,
            scales=lambda s: s.reshape(s.shape[::-1]).T,
        ),
    ]

"""The RMS norms: the faults and the sound habits that are not derived."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels._mutants.floats import flushed, sum_in_order, truncated, ulps, via_bf16, via_f16
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Change, Mutant, Step, same, with_changes
from kernelproof.kernels._mutants.needs import Needs, floor_below, more_than, ragged
from kernelproof.kernels._torch.block_formats import to_e8m0, to_fp4
from kernelproof.kernels._torch.norms import write_in_place

_PROGRAMS = 304  # of a persistent grid, as MI300X has compute units


@dataclass(frozen=True)
class _Norm:
    """A norm as a record of float32 steps. A quantizer takes its scales from what `measured` gives."""

    request: CatalogueRequest
    add: Step = torch.add
    stored_sum: Step = lambda total, residual: total
    squared: Step = same  # gives what the sum of squares reads
    scaled: Step = same  # gives what the factor is applied to
    mean_square: Step = lambda x: (x * x).mean(1)
    inverse: Step = lambda mean_square, eps: torch.rsqrt(mean_square + eps)
    normalize: Step = lambda x, inverse, weight: x * inverse * weight
    measured: Step = lambda y, weight: y
    scale: Step = lambda amax, largest: torch.where(amax > 0, amax / largest, 1)
    divide: Step = torch.div

    def __call__(self, x: Tensor, *operands: Any) -> Any:
        *residual, weight, eps = operands
        total, weight = self.add(x.float(), residual[0].float()) if residual else x.float(), weight.float()
        inverse = self.inverse(self.mean_square(self.squared(total.contiguous(), x.float())), eps)
        y = self.normalize(self.scaled(total), inverse[:, None], weight).contiguous()
        steps = {step.op: step for step in self.request.plain.trace(x, *operands).steps}
        results = self._results(y, self.measured(y, weight), steps)
        if not residual:
            return results if len(results) > 1 else results[0]
        stored = self.stored_sum(total, residual[0].float()).bfloat16().contiguous()
        return write_in_place((*results, stored), x, residual[0], self.request.variant)

    def _results(self, y: Tensor, measured: Tensor, steps: dict[str, Any]) -> tuple[Tensor, ...]:
        """Gives the results in the form that the formula's last steps have."""
        request, dtype = self.request, self.request.fp8
        if "max" not in steps:
            return (y.bfloat16(),)
        runs = y.reshape(*steps["max"].shape, -1)
        amax = measured.reshape(runs.shape).abs().amax(-1)
        if "mx_scale" in steps:
            scale = compute(steps["mx_scale"], amax)
            codes = compute(steps["quantize"], runs, scale[..., None]).reshape(y.shape)
            return codes.to(dtype) if steps["quantize"].is_fp8 else to_fp4(codes), to_e8m0(scale)
        largest = request.largest or torch.finfo(dtype).max
        scale = self.scale(amax, largest)
        codes = self.divide(runs, scale[..., None]).clamp(-largest, largest).to(dtype)
        return codes.reshape(y.shape), scale


def of_any_rms_norm(eps: str, long: Needs) -> Iterator[Change]:
    """Yields changes to the steps `mean_square` and `inverse`. `eps` is the name of that operand."""
    yield Change(
        "sound",
        "sums the squares one after another, and rsqrt is 3 ulps high",
        mean_square=lambda x: sum_in_order(x * x) * (1 / x.shape[1]),
        inverse=lambda m, e: ulps((m + e).rsqrt(), 3),
    )
    yield Change("nonlinear", f"{eps} is added outside the root", inverse=lambda m, e: 1 / (m.sqrt() + e))
    yield Change("nonlinear", f"{eps} is a floor, not a term", inverse=lambda m, e: m.clamp(min=e).rsqrt())
    yield Change(
        "nonlinear",
        "squares overflow in f16",
        mean_square=lambda x: (x * x).where(x.abs() < 256, torch.inf).mean(1),
    )
    yield Change(
        "indexing",
        "the mean is over K - 1",
        long,
        mean_square=lambda x: (x * x).sum(1) / max(x.shape[1] - 1, 1),
    )
    yield Change(
        "precision", "rsqrt is good to 13 bits", long, inverse=lambda m, e: ulps((m + e).rsqrt(), 1024)
    )


def _sound() -> Iterator[Change]:
    yield Change("sound", "rounds before the weight, as Hugging Face does", normalize=_as_hugging_face)
    yield Change("sound", "applies the weight first", normalize=lambda x, r, w: flushed(x * w) * r)
    yield Change("sound", "folds the factor into the weight", normalize=lambda x, r, w: x * flushed(r * w))
    yield Change(
        "sound", "divides each square by K", mean_square=lambda x: sum_in_order((x * x / x.shape[1]).flip(1))
    )


def _as_hugging_face(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    return via_bf16(via_bf16(x * inverse) * weight)


def _of_eps() -> Iterator[Change]:
    faults: dict[str, Step] = {
        "is fixed at 1e-6": lambda m, eps: (m + 1e-6).rsqrt(),
        "is raised to 1e-12": lambda m, eps: (m + max(eps, 1e-12)).rsqrt(),
        "is held in bf16": lambda m, eps: (m + via_bf16(m.new_tensor(eps))).rsqrt(),
        "is held in f16": lambda m, eps: (m + via_f16(m.new_tensor(eps))).rsqrt(),
    }
    return (Change("nonlinear", f"eps {words}", inverse=each) for words, each in faults.items())


def _of_the_mean() -> Iterator[Change]:
    def over(width: Step) -> Step:
        return lambda x: (x * x).sum(1) / width(x.shape[1])

    def of_the_first(count: Step) -> Step:
        return lambda x: (x * x)[:, : count(x.shape[1])].sum(1) / x.shape[1]

    def carried(x: Tensor) -> Tensor:
        own = (x * x).mean(1)
        return own + torch.nn.functional.pad(own, (_PROGRAMS, 0))[: len(own)]

    indexing: dict[str, tuple[Needs, Step]] = {
        "is over the next power of two": (
            lambda shape: shape["k"].bit_count() > 1,
            over(lambda k: 1 << (k - 1).bit_length()),
        ),
        "is over K padded to 256": (ragged(256), over(lambda k: k + -k % 256)),
        "misses a last partial tile of 256": (ragged(256), of_the_first(lambda k: k - k % 256 or k)),
        "sees only the first 32768 elements": (more_than(k=32768), of_the_first(lambda k: 32768)),
        "is not cleared between the rows of a persistent program": (more_than(m=_PROGRAMS), carried),
    }
    for words, (needs, each) in indexing.items():
        yield Change("indexing", f"the mean {words}", needs, mean_square=each)
    yield Change("nonlinear", "the mean is taken off first", mean_square=lambda x: x.var(1, correction=0))
    yield Change("nonlinear", "squares are f16", mean_square=lambda x: via_f16(x * x).mean(1))
    yield Change("precision", "the factor is held in bf16", inverse=lambda m, e: via_bf16((m + e).rsqrt()))


def _of_the_product() -> Iterator[Change]:
    def first_pass_only(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
        return x * inverse[torch.arange(len(x), device=x.device) % _PROGRAMS] * weight

    yield Change("scale", "multiplies by 1 + weight", normalize=lambda x, r, w: x * r * (1 + w))
    yield Change("format", "the weight passes through f16", normalize=lambda x, r, w: x * r * via_f16(w))
    yield Change("format", "the result passes through f16", normalize=lambda x, r, w: via_f16(x * r * w))
    yield Change("precision", "x × weight is rounded to bf16", normalize=lambda x, r, w: via_bf16(x * w) * r)
    yield Change("precision", "truncates before the weight", normalize=lambda x, r, w: truncated(x * r) * w)
    yield Change(
        "indexing",
        "rows past a persistent grid keep its factors",
        more_than(m=_PROGRAMS),
        normalize=first_pass_only,
    )


def _of_the_add() -> Iterator[Change]:
    yield Change(
        "sound", "reads the rounded sum", squared=via_bf16, scaled=via_bf16, normalize=_as_hugging_face
    )
    yield Change("sound", "squares the exact sum, and scales the stored one", scaled=via_bf16)
    yield Change("format", "the sum is made in f16", add=lambda x, residual: via_f16(x + residual))
    yield Change("precision", "the norm reads a truncated sum", scaled=truncated)
    yield Change("nonlinear", "the mean is of x alone", squared=lambda total, x: x)
    yield Change("state", "the residual stays as it was", stored_sum=lambda total, residual: residual)
    yield Change(
        "format",
        "the residual's ties round away from zero",
        stored_sum=lambda total, residual: ulps(total, 1),
    )


def _of_the_quantizer(request: CatalogueRequest) -> Iterator[Change]:
    def floored(floor: float) -> Change:
        return Change(
            "scale",
            f"amax has a floor of {floor:g}",
            floor_below(floor),
            measured=lambda y, weight: y.abs().clamp(min=floor),
        )

    yield Change("sound", "takes amax of the rounded values, and codes of the others", measured=via_bf16)
    yield Change("scale", "amax is taken before the weight", measured=lambda y, w: y / w.where(w != 0, 1))
    yield Change("scale", "amax passes through f16", measured=via_f16)
    yield from map(floored, (1e-4, 1e-12))
    if "_fp8" in request.operation:
        yield Change("sound", "multiplies by the scale's reciprocal", divide=lambda y, scale: y * (1 / scale))
        yield Change("scale", "zeros get the scale 0", scale=torch.div)
        yield Change(
            "scale", "scale is held in f16", scale=lambda amax, most: via_f16(amax / most).clamp(min=6e-8)
        )
        yield Change(
            "scale",
            "takes the next code for the largest",
            scale=lambda amax, largest: torch.where(amax > 0, amax / (largest * 13 / 14), 1),
        )


def norms(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    changes = [
        *of_any_rms_norm("eps", more_than(k=63)),
        *_sound(),
        *_of_eps(),
        *_of_the_mean(),
        *_of_the_product(),
    ]
    changes += _of_the_add() if request.operation.startswith("add_") else ()
    changes += () if request.operation.endswith("rms_norm") else _of_the_quantizer(request)
    return with_changes(_Norm(request), changes)

"""The RMS norms: the faults and the sound habits that are not derived."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.variant import (
    CatalogueRequest,
    Change,
    Needs,
    Step,
    Variant,
    chain,
    flushed,
    fp8_dtype,
    further,
    same,
    through,
    truncated,
    ulps,
)
from kernelproof.kernels._torch.block_formats import to_e8m0, to_fp4
from kernelproof.kernels._torch.norms import delivered

_bf16, _f16 = through(torch.bfloat16), through(torch.half)
_PROGRAMS = 304  # of a persistent grid, as MI300X has compute units


@dataclass(frozen=True)
class _Norm:
    """Its steps take and give float32. A quantizer takes its scales from what `measured` gives."""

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
        return delivered((*results, stored), x, residual[0], self.request.variant)

    def _results(self, y: Tensor, measured: Tensor, steps: dict[str, Any]) -> tuple[Tensor, ...]:
        """Gives the results in the form that the formula's last steps have."""
        request, dtype = self.request, fp8_dtype(self.request)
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


def _long(shape: dict[str, int]) -> bool:
    return shape["k"] >= 64


def _ragged(tile: int) -> Needs:
    return lambda shape: shape["k"] > tile and shape["k"] % tile > 0


def _past_one_pass(shape: dict[str, int]) -> bool:
    return shape["m"] > _PROGRAMS


def _sound() -> Iterator[Change]:
    yield Change("sound", "rounds before the weight, as Hugging Face does", normalize=_as_hugging_face)
    yield Change("sound", "applies the weight first", normalize=lambda x, r, w: flushed(x * w) * r)
    yield Change("sound", "folds the factor into the weight", normalize=lambda x, r, w: x * flushed(r * w))
    yield Change(
        "sound",
        "sums the squares one after another, and rsqrt is 3 ulps high",
        mean_square=lambda x: chain(x * x) * (1 / x.shape[1]),
        inverse=lambda mean_square, eps: ulps(torch.rsqrt(mean_square + eps), 3),
    )
    yield Change(
        "sound", "divides each square by K", mean_square=lambda x: chain((x * x / x.shape[1]).flip(1))
    )


def _as_hugging_face(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    return _bf16(_bf16(x * inverse) * weight)


def _of_eps() -> Iterator[Change]:
    faults: dict[str, Step] = {
        "is added outside the root": lambda m, eps: 1 / (m.sqrt() + eps),
        "is a floor, not a term": lambda m, eps: m.clamp(min=eps).rsqrt(),
        "is fixed at 1e-6": lambda m, eps: (m + 1e-6).rsqrt(),
        "is raised to 1e-12": lambda m, eps: (m + max(eps, 1e-12)).rsqrt(),
        "is held in bf16": lambda m, eps: (m + _bf16(m.new_tensor(eps))).rsqrt(),
        "is held in f16": lambda m, eps: (m + _f16(m.new_tensor(eps))).rsqrt(),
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
        "is over K padded to 256": (_ragged(256), over(lambda k: k + -k % 256)),
        "is over K - 1": (_long, over(lambda k: max(k - 1, 1))),
        "misses a last partial tile of 256": (_ragged(256), of_the_first(lambda k: k - k % 256 or k)),
        "sees only the first 32768 elements": (lambda s: s["k"] > 32768, of_the_first(lambda k: 32768)),
        "is not cleared between the rows of a persistent program": (_past_one_pass, carried),
    }
    for words, (needs, each) in indexing.items():
        yield Change("indexing", f"the mean {words}", needs, mean_square=each)
    yield Change("nonlinear", "the mean is taken off first", mean_square=lambda x: x.var(1, correction=0))
    yield Change("nonlinear", "squares are f16", mean_square=lambda x: _f16(x * x).mean(1))
    yield Change(
        "nonlinear",
        "squares overflow in f16",
        mean_square=lambda x: (x * x).where(x.abs() < 256, torch.inf).mean(1),
    )
    yield Change(
        "precision", "rsqrt is good to 13 bits", _long, inverse=lambda m, e: ulps((m + e).rsqrt(), 1024)
    )
    yield Change("precision", "the factor is held in bf16", inverse=lambda m, e: _bf16((m + e).rsqrt()))


def _of_the_product() -> Iterator[Change]:
    def first_pass_only(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
        return x * inverse[torch.arange(len(x), device=x.device) % _PROGRAMS] * weight

    yield Change("scale", "multiplies by 1 + weight", normalize=lambda x, r, w: x * r * (1 + w))
    yield Change("format", "the weight passes through f16", normalize=lambda x, r, w: x * r * _f16(w))
    yield Change("format", "the result passes through f16", normalize=lambda x, r, w: _f16(x * r * w))
    yield Change("precision", "x × weight is rounded to bf16", normalize=lambda x, r, w: _bf16(x * w) * r)
    yield Change("precision", "truncates before the weight", normalize=lambda x, r, w: truncated(x * r) * w)
    yield Change(
        "indexing", "rows past a persistent grid keep its factors", _past_one_pass, normalize=first_pass_only
    )


def _of_the_add() -> Iterator[Change]:
    yield Change("sound", "reads the rounded sum", squared=_bf16, scaled=_bf16, normalize=_as_hugging_face)
    yield Change("sound", "squares the exact sum, and scales the stored one", scaled=_bf16)
    yield Change("format", "the sum is made in f16", add=lambda x, residual: _f16(x + residual))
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
            lambda shape: shape["amax_floor"] < floor,
            measured=lambda y, weight: y.abs().clamp(min=floor),
        )

    yield Change("sound", "takes amax of the rounded values, and codes of the others", measured=_bf16)
    yield Change("scale", "amax is taken before the weight", measured=lambda y, w: y / w.where(w != 0, 1))
    yield Change("scale", "amax passes through f16", measured=_f16)
    yield from map(floored, (1e-4, 1e-12))
    if "_fp8" in request.operation:
        yield Change("sound", "multiplies by the scale's reciprocal", divide=lambda y, scale: y * (1 / scale))
        yield Change("scale", "zeros get the scale 0", scale=torch.div)
        yield Change(
            "scale", "scale is held in f16", scale=lambda amax, most: _f16(amax / most).clamp(min=6e-8)
        )
        yield Change(
            "scale",
            "takes the next code for the largest",
            scale=lambda amax, largest: torch.where(amax > 0, amax / (largest * 13 / 14), 1),
        )


def norms(request: CatalogueRequest, device: str) -> Iterator[Variant]:
    changes = [*_sound(), *_of_eps(), *_of_the_mean(), *_of_the_product()]
    changes += _of_the_add() if request.operation.startswith("add_") else ()
    changes += () if request.operation.endswith("rms_norm") else _of_the_quantizer(request)
    return further(_Norm(request), changes)

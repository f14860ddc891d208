"""Conversions to and from FP8, which the other families reuse."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelproof.kernels._mutants.variant import (
    Change,
    Step,
    Variant,
    fp8_dtype,
    further,
    same,
    through,
    truncated,
)
from kernelproof.kernels._registry import Request


@dataclass(frozen=True)
class Encoder:
    dtype: torch.dtype
    before: Step = same
    rounding: Step = torch.round  # of the significand, which is 8 to 16 for a normal value
    limit: Step = lambda magnitude, largest: magnitude.clamp(max=largest)
    after: Step = same  # takes the rounded value and the input

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        info, value = torch.finfo(self.dtype), self.before(x.float())
        magnitude = value.abs().clamp(max=4 * info.max)
        step = truncated(magnitude.clamp(min=info.smallest_normal), 23) / 8
        rounded = self.limit(self.rounding(magnitude / step) * step, info.max)
        return self.after(rounded.copysign(value), value).to(self.dtype)


def encoder_faults(dtype: torch.dtype, *, any_input: bool) -> list[Change]:
    """Without `any_input`, only those that show on finite values within the format's range."""
    info, ocp = torch.finfo(dtype), dtype == torch.float8_e4m3fn
    nan, lower = torch.nan, 240 if ocp else 224
    faults = [
        Change("format", "FP8 cast truncates instead of rounding", rounding=torch.floor),
        Change(
            "format",
            "FP8 cast rounds ties away from zero",
            rounding=lambda s: (s.double() + 0.5).floor().float(),
        ),
        Change("format", "FP8 cast rounds ties toward zero", rounding=lambda s: (s - 0.5).ceil().abs()),
        Change(
            "format",
            "FP8 cast loses the carry into the exponent",
            rounding=lambda s: s.round().where(s < 15.5, 8),
        ),
        Change("format", "FP8 cast mixes up OCP and FNUZ", before=lambda x: x * (2 if ocp else 0.5)),
        Change("format", f"FP8 cast saturates at {lower}", limit=lambda m, largest: m.clamp(max=lower)),
        Change(
            "format", "FP8 cast flushes subnormals", after=lambda y, x: y * (y.abs() >= info.smallest_normal)
        ),
    ]
    if ocp:
        faults.append(Change("format", "FP8 cast loses the sign of zero", after=lambda y, x: y + 0.0))
    if any_input:
        faults += [
            Change(
                "format", "FP8 cast does not saturate", limit=lambda m, largest: m.where(m <= largest, nan)
            ),
            Change("format", "FP8 cast turns infinity into NaN", after=lambda y, x: y.where(~x.isinf(), nan)),
            Change("format", "FP8 cast saturates NaN", after=lambda y, x: y.nan_to_num(info.max)),
        ]
    return faults


def double_roundings(needs_wide_input: bool) -> list[Change]:
    def wider_than(*dtypes: str) -> Step:
        return lambda shape: not needs_wide_input or shape["dtype"] not in dtypes

    return [
        Change(
            "format",
            "FP8 cast rounds twice, through bf16",
            wider_than("bf16"),
            before=through(torch.bfloat16),
        ),
        Change(
            "format",
            "FP8 cast rounds twice, through f16",
            wider_than("bf16", "f16"),
            before=through(torch.half),
        ),
        Change("format", "FP8 cast ignores the low 16 bits", wider_than("bf16"), before=truncated),
    ]


OTHER_NAN = Change("sound", "gives the other NaN", after=lambda y, x: torch.where(y.isnan(), -y, y))


def beyond_the_formula(dtype: torch.dtype, needs_wide_input: bool) -> list[Change]:
    """Gives the changes to a cast of any input that are not derived from a formula."""
    at_the_ends = [
        each
        for each in encoder_faults(dtype, any_input=True)
        if "saturate" in each.name or "inf" in each.name
    ]
    return [OTHER_NAN, *at_the_ends, *double_roundings(needs_wide_input)[1:]]


def encoders(request: Request, device: str) -> Iterator[Variant]:
    dtype = fp8_dtype(request)
    return further(Encoder(dtype), beyond_the_formula(dtype, True))


@dataclass(frozen=True)
class Decoder:
    table: Step = same  # takes the 256 right values and the least normal one

    def __call__(self, codes: torch.Tensor) -> torch.Tensor:
        if codes.dtype.itemsize > 1:
            return codes.float()
        values = torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()
        table = self.table(values, torch.finfo(codes.dtype).smallest_normal).to(codes.device)
        return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def decoder_faults(dtype: torch.dtype) -> list[Change]:
    """Those that show on finite codes. The first two are also derived from any formula."""
    factor = 0.5 if dtype == torch.float8_e4m3fn else 2
    top_exponent = torch.arange(256) & 0x78 == 0x78
    return [
        Change("format", "FP8 read mixes up OCP and FNUZ", table=lambda t, least: t * factor),
        Change("format", "FP8 read flushes subnormals", table=lambda t, least: t * ~(t.abs() < least)),
        Change(
            "format",
            "FP8 read gives subnormals a leading 1",
            table=lambda t, least: torch.where(t.abs() < least, (t + t.sign() * least) / 2, t),
        ),
        Change(
            "format",
            "FP8 read takes the top exponent for infinity",
            table=lambda t, least: torch.where(top_exponent, t * torch.inf, t),
        ),
    ]


def reading(changes: list[Change]) -> list[Change]:
    """Decoder faults, for a kernel whose step `decode` is a decoder."""
    return [Change(each.kind, each.name, decode=Decoder(**each.steps)) for each in changes]


def decoders(request: Request, device: str) -> Iterator[Variant]:
    changes = [
        Change("sound", "gives the other NaN", table=lambda t, least: torch.where(t.isnan(), -t, t)),
        *decoder_faults(fp8_dtype(request))[2:],
        Change("format", "FP8 read takes NaN for a number", table=lambda t, least: t.nan_to_num(480)),
    ]
    if request.fmt == "e4m3":
        changes.append(Change("format", "FP8 read loses the sign of zero", table=lambda t, least: t + 0.0))
    return further(Decoder(), changes)

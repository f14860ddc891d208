"""The faults of conversions to and from FP8."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.floats import truncated, via_f16
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Mutant, Step, same

_INFINITY_TO_NAN = "turns infinity into NaN"  # which is sound under a variant for finite inputs


@dataclass(frozen=True)
class Encoder:
    """Takes the place of a step that rounds to FP8. A rounding to a wider type stays as it is."""

    before: Step = same
    rounding: Step = torch.round  # of the significand, which is 8 to 16 for a normal value
    limit: Step = lambda magnitude, largest: magnitude.clamp(max=largest)
    after: Step = same  # takes the rounded value and the input

    def __call__(self, step: Any, x: torch.Tensor) -> torch.Tensor:
        if not step.is_fp8:
            return compute(step, x)
        dtype = getattr(torch, step.dtype.name)
        info, value = torch.finfo(dtype), self.before(x)
        magnitude = value.abs().clamp(max=4 * info.max)
        unit = truncated(magnitude.clamp(min=info.smallest_normal), 23) / 8
        rounded = self.limit(self.rounding(magnitude / unit) * unit, step.detail or info.max)
        return self.after(rounded.copysign(value), value).to(dtype).float()


def cast_faults(dtype: torch.dtype) -> dict[str, Encoder]:
    """Gives the faults of a cast that show on finite values within the format's range."""
    least, ocp = torch.finfo(dtype).smallest_normal, dtype == torch.float8_e4m3fn
    return {
        "truncates instead of rounding": Encoder(rounding=torch.floor),
        "rounds ties away from zero": Encoder(rounding=lambda s: (s.double() + 0.5).floor().float()),
        "rounds ties toward zero": Encoder(rounding=lambda s: (s - 0.5).ceil().abs()),
        "loses the carry into the exponent": Encoder(rounding=lambda s: s.round().where(s < 15.5, 8)),
        "mixes up OCP and FNUZ": Encoder(before=lambda x: x * (2 if ocp else 0.5)),
        "flushes subnormals": Encoder(after=lambda y, x: y * (y.abs() >= least)),
        **({"loses the sign of zero": Encoder(after=lambda y, x: y + 0.0)} if ocp else {}),
    }


def read_faults(dtype: torch.dtype) -> dict[str, Step]:
    """Gives the faults of a read that show on finite codes, as changes to the right values."""
    least, ocp = torch.finfo(dtype).smallest_normal, dtype == torch.float8_e4m3fn
    return {
        "is read with the other of OCP and FNUZ": lambda x: x * (0.5 if ocp else 2),
        "has its subnormals flushed": lambda x: x * (x.abs() >= least),
        "gives subnormals a leading 1": lambda x: x.where(x.abs() >= least, (x + x.sign() * least) / 2),
        "takes the top exponent for infinity": lambda x: x.where(x.abs() < 2**14 * least, x * torch.inf),
    }


def _other_nan(y: torch.Tensor, *rest: Any) -> torch.Tensor:
    return y.where(~y.isnan(), -y)


def _is_wider_than(dtypes: tuple[str, ...], shape: dict[str, Any]) -> bool:
    return shape["dtype"] not in dtypes


def encoders(request: CatalogueRequest, device: str, of_an_operand: bool = True) -> Iterator[Mutant]:
    """Yields the changes to a cast that is held to IEEE's rules on any input."""
    lower = 240 if request.fp8 == torch.float8_e4m3fn else 224
    # Each with the dtypes of an operand that it would leave as it is.
    faults: dict[str, tuple[Encoder, *tuple[str, ...]]] = {
        f"saturates at {lower}": (Encoder(limit=lambda m, largest: m.clamp(max=lower)),),
        "does not saturate": (Encoder(limit=lambda m, largest: m.where(m <= largest, torch.nan)),),
        _INFINITY_TO_NAN: (Encoder(after=lambda y, x: y.where(~x.isinf(), torch.nan)),),
        "saturates NaN": (Encoder(after=lambda y, x: y.nan_to_num(torch.finfo(request.fp8).max)),),
        "rounds twice, through f16": (Encoder(before=via_f16), "bf16", "f16"),
        "ignores the low 16 bits": (Encoder(before=truncated), "bf16"),
    }
    yield Mutant("sound", "gives the other NaN", request.plain.changing({"round": Encoder(after=_other_nan)}))
    for words, (encoder, *exact) in faults.items():
        is_sound = words == _INFINITY_TO_NAN and "finite" in (request.variant or "")
        kernel = request.plain.changing({"round": encoder})
        needs = partial(_is_wider_than, tuple(exact) if of_an_operand else ())
        yield Mutant("sound" if is_sound else "format", f"FP8 cast {words}", kernel, needs)


def decoders(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    def then(change: Step) -> Step:
        return lambda codes: change(request.plain(codes))

    yield Mutant("sound", "gives the other NaN", then(_other_nan))
    yield Mutant("format", "FP8 read takes NaN for a number", then(lambda y: y.nan_to_num(480)))
    if request.fmt == "e4m3":
        yield Mutant("format", "FP8 read loses the sign of zero", then(lambda y: y + 0.0))

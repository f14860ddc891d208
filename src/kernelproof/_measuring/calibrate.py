"""Measuring a device's accumulators, and fitting the envelope's model to them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from kernelproof import oracles
from kernelproof._errors import InputError
from kernelproof._model.environment import Environment
from kernelproof._running.runner import Progress
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.kernels import _accumulators
from kernelproof.kernels._torch import quantize_token
from kernelproof.oracles._envelope import ACCUMULATORS, UNIT, Accumulator

LENGTHS = (16, 64, 256, 1024, 4096, 7168, 16384)
MARGIN = 1.5
# Whatever sums them, each term may be rounded on its way in, by a product or a scale.
_LEAST_ROUNDING = 1.0


@dataclass(frozen=True)
class Measurement:
    errors: dict[int, float]  # by K, the largest in units of 2^-24 × (|v| + ‖t‖₂)
    builtin: str = "float32"  # the accumulator that is meant to cover it, whose bits and run it has

    def fit(self) -> Accumulator:
        """Gives the narrowest model, over all K alike, that covers every error with the margin."""
        builtin, needed = ACCUMULATORS[self.builtin], MARGIN * np.array(list(self.errors.values()))
        k = np.minimum(list(self.errors), builtin.run or max(self.errors))
        most = max((needed / np.sqrt(k)).max(), _LEAST_ROUNDING)
        # A sum of a few FP8 terms with a subnormal factor errs more, for its length, than any of these.
        least = min(builtin.rounding, most) if builtin.bits < 24 else _LEAST_ROUNDING
        models, step = [], max(0.1, most / 1000)
        for rounding in np.arange(least, most + step, step):
            truncation = max(((needed - rounding * np.sqrt(k)) / k).max(), 0.0)
            rounding, truncation = round(float(rounding), 1), math.ceil(truncation * 1000) / 1000
            models.append(replace(builtin, rounding=rounding, truncation=truncation))
        return min(models, key=lambda model: np.log(_allowed(model, k)).sum())

    def share_of_default(self) -> float:
        """Gives the most of the built-in envelope that any error takes."""
        allowed = _allowed(ACCUMULATORS[self.builtin], np.array(list(self.errors)))
        return float((np.array(list(self.errors.values())) / allowed).max())


def measure(bank: Bank, device: str, seed: int, progress: Progress) -> dict[str, Measurement]:
    sums, fp8_sums = _accumulators.on(device), _accumulators.fp8_on(device)
    fp8 = _accumulators.fp8_dtype(device) or torch.float8_e4m3fn
    found = {name: Measurement(dict.fromkeys(LENGTHS, 0.0), _builtin(name)) for name in sums | fp8_sums}
    m, n = (64, 256) if device == "cpu" else (512, 2048)
    for done, k in enumerate(LENGTHS):
        progress("calibrate", done, len(LENGTHS))
        for pair in _operands(bank, m, n, k, seed):
            wide = [torch.from_numpy(each.astype(np.float32)).to(device).bfloat16() for each in pair]
            errors = _errors(sums, *wide)
            # FP8 units do worst where an outlier leads terms of one sign, so each pair also loses its signs.
            for both in (wide, [each.abs() for each in wide]) if fp8_sums else ():
                errors += _errors(fp8_sums, *(quantize_token(each, dtype=fp8)[0] for each in both))
            for name, error in errors:
                if not math.isfinite(error):
                    raise InputError(
                        f"cannot calibrate {device}: {name} gave a sum that is not finite at K={k}"
                    )
                found[name].errors[k] = max(found[name].errors[k], error)
    return found


def to_toml(found: dict[str, Measurement], machine: Environment) -> str:
    text = json.dumps  # a JSON string is a TOML string too
    versions = ", ".join(f"{name} = {text(version)}" for name, version in machine.versions.items())
    lines = [
        "format = 1",
        f"architecture = {text(machine.architecture or 'cpu')}",
        f"device = {text(machine.device_name)}",
        f"versions = {{ {versions} }}",
    ]
    for name, measurement in found.items():
        model = measurement.fit()
        lines += [
            f"\n[accumulators.{name}]",
            f"# Largest error by K: {', '.join(f'{k}: {e:.1f}' for k, e in measurement.errors.items())}",
            f"rounding = {model.rounding}",
            f"truncation = {model.truncation}",
            *([f"bits = {model.bits}"] if model.bits < 24 else []),
            *([f"run = {model.run}"] if model.run else []),
        ]
    return "\n".join(lines) + "\n"


def _errors(sums: dict[str, _accumulators.Sum], x: torch.Tensor, w: torch.Tensor) -> list[tuple[str, float]]:
    # Float64 is 2^29 times finer than what is measured, which is exact enough.
    left, right = x.float().double(), w.float().double().T
    exact, norm = left @ right, (left**2 @ right**2).sqrt()
    unit = (UNIT * (exact.abs() + norm)).clamp(min=1e-300)
    return [(name, float(((total(x, w) - exact).abs() / unit).max())) for name, total in sums.items()]


def _builtin(name: str) -> str:
    return "float32" if not name.startswith("fp8") else "fp8-fast" if name.endswith("-fast") else "fp8"


def _allowed(model: Accumulator, k: np.ndarray) -> np.ndarray:
    return model.radius(k, np.ones(1), np.zeros(1)) / UNIT


def _operands(bank: Bank, m: int, n: int, k: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields real weights, their FP8 codes, terms of one sign, and an outlier that leads the sum."""
    draw = Draw(k, seed)
    sample = bank.matrix(draw, n, k)
    x = sample.activations(m, draw.rng(1)).astype(np.float32)
    yield x, sample.weight
    yield x, oracles.decode(oracles.prepack_row(sample.weight)[0])
    yield np.abs(x), np.abs(sample.weight)
    yield x * np.where(np.arange(k) == 0, 1024, 1), sample.weight

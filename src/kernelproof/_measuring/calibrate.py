"""Measuring a device's accumulators, and fitting the envelope's model to them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from kernelproof import oracles
from kernelproof._execution.messages import Environment
from kernelproof._running.runner import Progress
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.kernels import _accumulators
from kernelproof.oracles._envelope import ACCUMULATORS, UNIT, Accumulator

LENGTHS = (16, 64, 256, 1024, 4096, 7168, 16384)
MARGIN = 1.5
# Whatever sums them, each term may be rounded on its way in, by a product or a scale.
_LEAST_ROUNDING = 1.0


@dataclass(frozen=True)
class Measurement:
    errors: dict[int, float]  # by K, the largest in units of 2^-24 × (|v| + ‖t‖₂)

    def fit(self) -> Accumulator:
        """The narrowest model, over all K alike, that covers every error with the margin."""
        k, needed = np.array(list(self.errors)), MARGIN * np.array(list(self.errors.values()))
        models = []
        for rounding in np.arange(
            _LEAST_ROUNDING, max((needed / np.sqrt(k)).max(), _LEAST_ROUNDING) + 0.1, 0.1
        ):
            truncation = max(((needed - rounding * np.sqrt(k)) / k).max(), 0.0)
            models.append(Accumulator(round(float(rounding), 1), math.ceil(truncation * 1000) / 1000))
        return min(models, key=lambda model: np.log(_allowed(model, k)).sum())

    def share_of_default(self) -> float:
        """The most of the built-in float32 envelope that any error takes."""
        allowed = _allowed(ACCUMULATORS["float32"], np.array(list(self.errors)))
        return float((np.array(list(self.errors.values())) / allowed).max())


def measure(bank: Bank, device: str, seed: int, progress: Progress) -> dict[str, Measurement]:
    sums = _accumulators.on(device)
    found = {name: Measurement(dict.fromkeys(LENGTHS, 0.0)) for name in sums}
    m, n = (64, 256) if device == "cpu" else (512, 2048)
    for done, k in enumerate(LENGTHS):
        progress("calibrate", done, len(LENGTHS))
        for pair in _operands(bank, m, n, k, seed):
            x, w = (torch.from_numpy(each.astype(np.float32)).to(device).bfloat16() for each in pair)
            # Float64 is 2^29 times finer than what is measured, which is exact enough.
            exact, norm = x.double() @ w.double().T, (x.double() ** 2 @ (w.double() ** 2).T).sqrt()
            unit = (UNIT * (exact.abs() + norm)).clamp(min=1e-300)
            for name, total in sums.items():
                error = float(((total(x, w) - exact).abs() / unit).max())
                found[name].errors[k] = float(np.maximum(found[name].errors[k], error))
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
        ]
    return "\n".join(lines) + "\n"


def _allowed(model: Accumulator, k: np.ndarray) -> np.ndarray:
    return model.radius(k, np.ones(1), np.zeros(1)) / UNIT


def _operands(bank: Bank, m: int, n: int, k: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Real weights, their FP8 codes, terms of one sign, and an outlier that the sum carries throughout."""
    draw = Draw(k, seed)
    sample = bank.matrix(draw, n, k)
    x = sample.activations(m, draw.rng(1)).astype(np.float32)
    yield x, sample.weight
    yield x, oracles.decode(oracles.prepack_row(sample.weight)[0])
    yield np.abs(x), np.abs(sample.weight)
    yield x * np.where(np.arange(k) == 0, 1024, 1), sample.weight

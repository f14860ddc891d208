"""RRMSE, NMSE, cosine and SNR, in float64."""

import math
from dataclasses import dataclass

import numpy as np

from kernelproof.operations._operation import Quantization
from kernelproof.oracles._tape.dtypes import widen

CHUNK = 1 << 18


@dataclass
class Moments:
    """Sums over a result y and its reference r, which may arrive in pieces."""

    rr: float = 0.0
    yy: float = 0.0
    ry: float = 0.0
    error: float = 0.0

    def add(self, y: np.ndarray, r: np.ndarray) -> None:
        y, r = y.ravel(), r.ravel()
        if not np.isfinite(r).all():  # a NaN or infinity that is expected, and given, is no error
            counted = np.isfinite(r) | ~((y == r) | (np.isnan(y) & np.isnan(r)))
            y, r = y[counted], r[counted]
        with np.errstate(invalid="ignore", over="ignore"):
            self.rr += float(r @ r)
            self.yy += float(y @ y)
            self.ry += float(r @ y)
            self.error += float((y - r) @ (y - r))

    def figures(self) -> dict[str, float]:
        """Gives the figures. Against an all-zero reference, anything but zeros is infinitely wrong."""
        if self.error == 0:
            return {"rrmse": 0.0, "nmse": 0.0, "cosine": 1.0, "snr_db": math.inf}
        nmse = self.error / self.rr if self.rr else self.error * math.inf
        norms = math.sqrt(self.rr) * math.sqrt(self.yy)
        cosine = float(np.clip(self.ry / norms, -1, 1)) if norms else 0.0
        return {"rrmse": math.sqrt(nmse), "nmse": nmse, "cosine": cosine, "snr_db": -10 * math.log10(nmse)}


def quantization_figures(quantization: Quantization, weights_too: bool) -> dict[str, float]:
    """Gives the error that quantizing causes in the output, or in the weights if they are the output."""
    of_weights, of_outputs = Moments(), Moments()
    if weights_too or quantization.outputs is None:
        step = max(CHUNK // quantization.original.shape[1], 1)
        for start in range(0, len(quantization.original), step):
            rows = slice(start, start + step)
            of_weights.add(quantization.packed.rows(rows).columns().value, widen(quantization.original[rows]))
    if quantization.outputs is None:
        return of_weights.figures() | {"weight_rrmse": of_weights.figures()["rrmse"]}
    of_outputs.add(widen(quantization.outputs[1]), widen(quantization.outputs[0]))
    return of_outputs.figures() | ({"weight_rrmse": of_weights.figures()["rrmse"]} if weights_too else {})

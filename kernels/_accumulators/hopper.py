"""How the FP8 tensor cores of NVIDIA's Hopper sum, bit for bit, in plain torch.

After the models of Xie et al., "MMA-Sim" (arXiv:2511.10909), and of Khattak and Mikaitis, "Accurate Models
of NVIDIA Tensor Cores" (arXiv:2512.07004). One instruction adds 32 exact products to its accumulator. It
aligns all 33 to the largest exponent, cuts each toward zero after 13 fractional bits, adds them exactly, and
cuts the sum likewise. A product's exponent is the sum of its factors', and a subnormal's is the least normal.
"""

import torch
from torch import Tensor

_FRACTION_BITS = 13
_CHUNK = 1 << 18  # products in one step


def run_sums(x: Tensor, weight: Tensor, run: int, least_normal: float, step: int = 32) -> Tensor:
    """Gives the sums [runs, M, N] of `run` columns each, of codes held as float32. Ada's `step` is 16."""
    x, weight = (_in_runs(each, run, step) for each in (x, weight))
    rows = max(_CHUNK // x[0].numel(), 1)
    return torch.cat([_chained(x, part, least_normal) for part in weight.split(rows, 3)], 2)


def _in_runs(values: Tensor, run: int, step: int) -> Tensor:
    """Pads a matrix and reshapes it to [instructions of a run, runs, step, rows]."""
    run += -run % step
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % run))
    return padded.reshape(len(values), -1, run // step, step).permute(2, 1, 3, 0).contiguous()


def _chained(x: Tensor, weight: Tensor, least_normal: float) -> Tensor:
    """Gives the accumulators after one instruction has added to the result of the one before."""
    total = x.new_zeros((x.shape[1], x.shape[3], weight.shape[3]))
    for left, right in zip(x[..., None], weight[..., None, :], strict=True):
        powers = [_cut(each.abs(), 0).clamp(min=least_normal) * (each != 0) for each in (left, right)]
        largest = torch.maximum((powers[0] * powers[1]).amax(1), _cut(total.abs(), 0))
        unit = largest.clamp(min=least_normal**2) * 2.0**-_FRACTION_BITS
        units = (left * right).div_(unit[:, None]).trunc_().sum(1) + (total / unit).trunc()
        total = _cut(units * unit, _FRACTION_BITS)
    return total


def _cut(values: Tensor, fraction_bits: int) -> Tensor:
    return (values.view(torch.int32) & -(1 << 23 - fraction_bits)).view(torch.float32)

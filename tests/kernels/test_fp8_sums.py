"""The emulation of Hopper's FP8 sums, and the device's own."""

import pytest
import torch

from kernelproof.kernels import _accumulators
from kernelproof.kernels._accumulators.hopper import run_sums
from kernelproof.kernels._accumulators.triton_dot import chained_dot

E4M3 = torch.float8_e4m3fn
HOPPER = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)


def emulated(pairs, run=128):
    x, weight = torch.tensor(pairs, dtype=torch.float32).T[:, None]
    return run_sums(x, weight, run, 2.0**-6).sum().item()


@pytest.mark.parametrize(
    ("pairs", "total"),
    [
        ([(128, 64), (1, 1)], 8193),
        ([(128, 128), (1, 1)], 16384),
        ([(128, 128), (-1, 3)], 16382),  # toward zero
        ([(128, 128), *[(1, 1)] * 31], 16384),  # each alone, before they are added
        ([(128, 128), (-128, 128), (1, 1)], 0),
        ([(128, 64), (128, 64), (1, 1)], 16384),  # the sum is cut too
        ([(96, 96), (-96, 96), (1, 0.5)], 0.5),  # 96 × 96 is past 2^13, but has the exponent 12
        ([(2**-9, 256), (2**-9, 2**-3)], 0.5),  # a subnormal has the exponent -6
        ([(0, 448), (2**-9, 2**-9)], 2**-18),
        ([(128, 128), *[(0, 0)] * 126, (1, 1)], 16384),
        ([(128, 128), *[(0, 0)] * 127, (1, 1)], 16385),  # a new run
    ],
)
def test_what_is_kept(pairs, total):
    assert emulated(pairs) == total


def codes(k, device):
    values = torch.randn(2, 64, k, generator=torch.Generator().manual_seed(k)) ** 3
    return values.clamp(-448, 448).to(E4M3).to(device)


@pytest.mark.skipif(not HOPPER, reason="needs an sm_90 GPU")
@pytest.mark.parametrize(("name", "k"), [("fp8-dot", 128), ("fp8-dot-fast", 1024)])
def test_the_emulation_gives_hoppers_bits(name, k):
    x, weight = codes(k, "cuda")
    wanted = run_sums(x.float(), weight.float(), k, 2.0**-6)[0]
    assert torch.equal(_accumulators.fp8_on("cuda")[name](x, weight), wanted)


@pytest.mark.parametrize("promote", [False, True])
@pytest.mark.parametrize("k", [16, 256])
def test_the_triton_product(device, promote, k):
    if device != "cpu" and _accumulators.fp8_dtype(device) != E4M3:
        pytest.skip("needs OCP FP8")
    x, weight = codes(k, device).float().sign().to(E4M3)
    assert torch.equal(chained_dot(x, weight, 128, promote), x.float() @ weight.float().T)

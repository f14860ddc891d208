"""References that cast to torch's E8M0."""

import numpy as np
import pytest
import torch

from kernelproof.oracles._tape.block_scales import nearest_power
from kernelproof.oracles._tape.bounds import Bounds
from kernelproof.testing import assert_matches

E8M0 = torch.float8_e8m0fnu


def test_the_cast_is_that_of_torch_around_every_bfloat16():
    patterns = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 1, 0xFFFF])
    x = torch.from_numpy(patterns.view(np.float32))
    theirs = x.to(E8M0).double().numpy()
    with np.errstate(all="ignore"):
        ours = nearest_power(Bounds.point(x.double().numpy()))
    assert np.array_equal(ours.high, theirs, equal_nan=True)


def quantize(x, to_scale=lambda amax: amax.to(E8M0), as_bytes=False):
    scale = to_scale(x.float().abs().amax(-1, keepdim=True).clamp(min=1e-20) / 256)
    codes = (x.float() / scale.float()).to(torch.float8_e4m3fn)
    return codes, scale.view(torch.uint8) if as_bytes else scale


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_scale_that_is_rounded_down_fails(as_bytes):
    def reference(x):
        return quantize(x, as_bytes=as_bytes)

    def down(x):
        return quantize(x, lambda amax: amax.log2().floor().exp2().to(E8M0), as_bytes)

    example = (torch.randn(24, 32, generator=torch.Generator().manual_seed(0)).bfloat16(),)
    assert_matches(reference, reference, example)
    with pytest.raises(AssertionError, match=r"outside the envelope|differ"):
        assert_matches(down, reference, example)

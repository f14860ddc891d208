"""Faults that an example hides, and that a probe which follows from it must show."""

from functools import partial

import pytest
import torch
from matching.references import randn

from kernelproof.testing import assert_matches


def grouped_routing(fault, logits, bias):
    scores = logits.float().sigmoid() + bias
    scores = scores.bfloat16().float() if fault == "scores in bf16" else scores
    groups = scores.view(len(scores), 4, 8).amax(-1)
    kept = torch.zeros_like(groups).scatter_(1, groups.topk(2)[1], 1).repeat_interleave(8, 1)
    return scores.masked_fill(kept == 0, 0 if fault == "masks with zero" else -torch.inf).topk(4)[1]


def softmax(fault, x):
    weights = (x.float() - x.amax(-1, keepdim=True).clamp(min=-1e4 if fault else -torch.inf)).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def running_amax(fault, x, amax):
    amax.copy_(x.abs().max() if fault else amax.maximum(x.abs().max()))


def into_out(fault, x, out):
    out.copy_(2 * x + 0 * out if fault else 2 * x)


def into_bytes(fault, x, cache):
    if fault:
        cache.zero_()
    cache[1] = x.to(torch.float8_e5m2).view(torch.uint8)


def exponents(fault, x):
    amax = x.float().view(len(x), -1, 32).abs().amax(-1)
    return ((amax.view(torch.int32) + 0x10000 * bool(fault)) >> 23).to(torch.uint8)


def into_flags(fault, x, out):
    out[: 2 if fault else None] = (x > 0)[: 2 if fault else None]
    if fault:
        out[2:] |= x[2:] > 0


def prefix_sums(fault, x):
    return x.half().cumsum(-1).float() if fault else x.cumsum(-1)


@pytest.mark.parametrize(
    ("function", "fault", "example"),
    [
        (grouped_routing, "masks with zero", lambda: (randn(2, 32), torch.randn(32) / 10)),
        (grouped_routing, "scores in bf16", lambda: (randn(1, 32), torch.randn(32) / 10)),
        (softmax, "maximum from -1e4", lambda: (randn(4, 33),)),
        *[(running_amax, "overwrites", lambda: (randn(4, 33), torch.zeros(1)))] * 3,
        (into_out, "reads out", lambda: (randn(4, 33), torch.zeros(4, 33).bfloat16())),
        (into_bytes, "wipes the rest", lambda: (randn(33), torch.zeros(4, 33, dtype=torch.uint8))),
        *[(exponents, "rounds up", lambda: (randn(1, 32),))] * 2,
        (into_flags, "only sets", lambda: (randn(4, 33), torch.zeros(4, 33, dtype=torch.bool))),
        (prefix_sums, "in fp16", lambda: (torch.randn(1, 50_000),)),
    ],
)
def test_a_probe_shows_the_fault(function, fault, example, request):
    seed = request.node.callspec.indices["fault"]
    torch.manual_seed(seed)
    reference, args = partial(function, None), example()
    assert_matches(reference, reference, args, seed=seed)
    with pytest.raises(AssertionError, match=r"^fail"):
        assert_matches(partial(function, fault), reference, args, seed=seed)

"""What the probes of the routers can tell apart."""

import pytest
import torch

from kernelproof.kernels import _torch
from support.running import failing_cases, small_contract


def clamped(logits):
    return torch.where(logits.isfinite(), logits.clamp(max=1e30), logits)


def padded_with_a_finite_mask(logits):
    return torch.nn.functional.pad(logits, (0, 7), value=-1e30)


@pytest.mark.parametrize("name", ["moe_routing_softmax", "moe_routing_gpt_oss"])
@pytest.mark.parametrize("fault", [clamped, padded_with_a_finite_mask])
def test_a_finite_limit_on_logits_fails(tmp_path, name, fault):
    def kernel(logits, top_k):
        real = logits.isfinite().all()  # so that the fault stays clear of the padded experts
        return getattr(_torch, name)(fault(logits) if real else logits, top_k)

    assert failing_cases(small_contract(tmp_path, name), kernel, "probe-*", first_only=True)


def with_exp2_and_fma(logits, top_k):
    """Rounds the scaled maximum but not the scaled logits, as a fused multiply-add does."""
    chosen, ids = logits.float().topk(top_k)
    log2e = torch.tensor(1.4426950408889634)
    powers = (chosen.double() * log2e.double() - (chosen[:, :1] * log2e).double()).float().exp2()
    return (powers / powers.sum(1, keepdim=True)).to(logits.dtype), ids.int()


@pytest.mark.parametrize("name", ["moe_routing_softmax", "moe_routing_gpt_oss"])
def test_enormous_logits_spare_a_softmax_that_scales_them_first(tmp_path, name):
    assert not failing_cases(small_contract(tmp_path, name), with_exp2_and_fma, "probe-far-*-any-*")

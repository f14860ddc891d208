"""A contract with a user's own few shapes must still reach what its parent is for."""

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import failing_cases, small_contract


def clamps_scales(x, weight, x_scale, weight_scale):
    return _torch.gemm_mxfp4(x, weight, x_scale.clamp(min=16), weight_scale)


def flushes_small_blocks(x):
    return _torch.quantize_mxfp4(x * (x.abs() > 1e-30))


def routed(rank, epsilon):
    def kernel(logits, bias, top_k, scale):
        scores = logits.sigmoid()
        ids = rank(scores + bias).topk(top_k).indices
        chosen = scores.gather(1, ids)
        return chosen / (chosen.sum(1, keepdim=True) + epsilon) * scale, ids.int()

    return kernel


def misses_a_first_amax(x, weight, eps):
    scale = torch.rsqrt(x.float().pow(2).mean(1, keepdim=True) + eps)
    y = x.float() * scale * weight.float()
    amax = y[:, 1:].abs().amax(1).clamp(min=448 * 2.0**-126)
    return (y / (amax[:, None] / 448)).clamp(-448, 448).to(torch.float8_e4m3fn), amax / 448


@pytest.mark.parametrize(
    ("parent", "shape", "kernel", "probe"),
    [
        ("gemm_mxfp4", "m = 1, n = 32, k = 256", clamps_scales, "extreme-x-scales"),
        ("quantize_mxfp4", "m = 1, k = 128", flushes_small_blocks, "every-step"),
        ("moe_routing", "m = 1, experts = 64, top_k = 4", routed(torch.Tensor.half, 0), "near-ties"),
        ("moe_routing", "m = 4, experts = 64, top_k = 4", routed(torch.Tensor.float, 1e-12), "low-logits"),
        ("rms_norm_fp8_token", "m = 1, k = 515", misses_a_first_amax, "heavy-ends"),
    ],
    ids=lambda each: each if isinstance(each, str) and " " not in each else "",
)
def test_few_rows_get_what_a_probe_spreads_over_many(tmp_path, parent, shape, kernel, probe):
    contract = small_contract(tmp_path, parent, shapes=f"{{ {shape} }}")
    assert failing_cases(contract, kernel, f"probe-{probe}-*", first_only=True)
    assert not failing_cases(contract, getattr(_torch, parent), f"probe-{probe}-*")


@pytest.mark.parametrize(
    ("parent", "given", "key", "value"),
    [
        ("attention_noncausal", "queries = [40, 17],", "causal", "false"),
        ("attention_prefill", "", "queries", "[1, 1]"),
        ("attention_window", "queries = [40, 17],", "window", "16"),
        ("attention", "", "sinks", "false"),
    ],
)
def test_shapes_may_not_silently_drop_what_their_parent_is_for(tmp_path, parent, given, key, value):
    shape = f'{given} lengths = [40, 17], heads = 4, kv_heads = 2, head_size = 32, dtype = "bf16"'
    with pytest.raises(InputError, match=f"every shape that it extends states `{key}`"):
        load_contract(small_contract(tmp_path, parent, shapes=f"{{ {shape} }}"))
    assert load_contract(small_contract(tmp_path, parent, shapes=f"{{ {shape}, {key} = {value} }}"))

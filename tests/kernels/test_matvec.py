"""The Kimi-K3 kernels away from their contracts' shapes: several tokens, and rows wider than one tile."""

import pytest
import torch

from kernelproof.kernels import _torch, _triton


@pytest.mark.parametrize("name", ["kda_input", "latent_tail_bf16", "latent_tail_fp8", "mla_gate"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 203, 192), (2, 19, 8192 + 64)])
def test_triton_equals_torch_where_every_sum_is_exact(device, name, m, n, k):
    generator = torch.Generator().manual_seed(0)

    def pick(values, *shape):
        return torch.tensor(values)[torch.randint(len(values), shape, generator=generator)].to(device)

    x, gain = pick([-2.0, 2.0], m, k).bfloat16(), pick([1.0, 2.0], k).bfloat16()
    weight, other = pick([-1 / 64, 0.0, 1 / 32], n, k).bfloat16(), pick([-1.0, 3.0], m, n).bfloat16()
    codes = weight.to(torch.float8_e4m3fn)
    arguments = {
        "kda_input": (x, codes, pick([0.5, 1.0, 4.0], n, k // 64)),
        "latent_tail_bf16": (x, other, gain, weight, 12.0),
        "latent_tail_fp8": (x, other, gain, codes, pick([0.5, 1.0, 4.0], n), 12.0),
        "mla_gate": (x, weight, other),
    }[name]
    assert torch.equal(getattr(_triton, name)(*arguments), getattr(_torch, name)(*arguments))

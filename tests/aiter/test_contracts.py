"""The contracts written for AITER pass sound kernels, and are no looser than they say."""

import pytest
import torch

from kernelproof.kernels import _torch

STORE = 'tokens = 19, kv_heads = 2, head_size = 64, block_size = 4, dtype = "f32"'


def truncating_store(k, v, k_cache, v_cache, slot_mapping, k_scale, v_scale):
    """At most one code off."""
    k, v = ((x.view(torch.int32) & -(1 << 20)).view(torch.float32) for x in (k / k_scale, v / v_scale))
    _torch.kv_store(k, v, k_cache, v_cache, slot_mapping, 1.0, 1.0)


@pytest.mark.parametrize(
    ("contract", "kernel", "verdict"),
    [
        ("kv_store_aiter", _torch.kv_store, "pass"),
        ("kv_store_aiter", _torch.kv_store_reciprocal, "pass"),
        ("kv_store_aiter", truncating_store, "fail"),
        ("kv_store_reciprocal", _torch.kv_store, "fail"),
    ],
)
def test_store_variants(judge, tmp_path, contract, kernel, verdict):
    (tmp_path / "small.toml").write_text(f'extends = "{contract}"\nshapes = [{{ {STORE} }}]\n')
    assert judge(kernel, tmp_path / "small.toml").verdict == verdict

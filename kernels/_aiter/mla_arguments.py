"""A paged latent cache as AITER's MLA kernels take it: in pages of one token, listed by request."""

import torch
from torch import Tensor


def rows(kv_cache: Tensor) -> Tensor:
    """Gives a view of the cache as [slots, 1, D]."""
    try:
        return kv_cache.view(-1, 1, kv_cache.shape[2])
    except RuntimeError:
        strides = kv_cache.stride()
        raise ValueError(f"kv_cache has strides {strides}, but AITER needs its slots evenly spaced") from None


def slots(block_table: Tensor, lengths: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Gives AITER's `kv_indptr` and `kv_indices`: where each request's slots start, and all of those."""
    within = torch.arange(block_size, dtype=torch.int32, device=block_table.device)
    every = (block_table[..., None] * block_size + within).flatten(1)
    used = torch.arange(every.shape[1], device=every.device) < lengths[:, None]
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), every[used]

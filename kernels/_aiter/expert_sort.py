"""The sort of tokens by expert, which AITER does in HIP and the adapters do in torch."""

import torch
from torch import Tensor


def sorted_by_expert(topk_ids: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives places in the flattened ids, the expert of each tile of them, and how many places are in use.

    Each expert's places fill whole tiles, and the padding is the count of ids. There is room for any routing.
    """
    ids, order = topk_ids.flatten().long().sort(stable=True)
    counts = ids.bincount(minlength=experts)
    tiles = (counts + tile - 1) // tile
    padding = tiles * tile - counts
    most_tiles = (len(ids) + experts * (tile - 1)) // tile
    places = order.new_full((most_tiles * tile,), len(ids))
    places[torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[ids]] = order
    of_tiles = torch.searchsorted(tiles.cumsum(0), torch.arange(most_tiles, device=ids.device), right=True)
    return places.int(), of_tiles.clamp(max=experts - 1).int(), (tiles.sum(0, keepdim=True) * tile).int()

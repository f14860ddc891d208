"""An atomic on a 16-bit element, which compilers build from a load and a compare-and-swap of its whole dword.

At the edge of a tensor, half of that dword lies outside. That is sound as long as the swap keeps that half.
"""

import numpy as np

from ..memory import GlobalMemory
from .operands import U16, U32
from .transfers import compare_and_swap


def load_before_swap(memory: GlobalMemory, addresses: np.ndarray) -> np.ndarray:
    """Loads dwords, of which a half that lies outside its tensor is zero."""
    on_edge, inner = _edges(memory, addresses)
    found = np.empty(addresses.shape, U32)
    found[~on_edge] = memory.load(addresses[~on_edge], 4)
    found[on_edge] = memory.load((addresses + 2 * inner)[on_edge], 2) << 16 * inner[on_edge]
    return found


def swap(memory: GlobalMemory, addresses: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Compares and swaps dwords, or only the inner half of one whose outer half is to stay as it is."""
    on_edge, inner = _edges(memory, addresses)
    if not on_edge.any():
        return memory.update(addresses, 4, data, compare_and_swap)
    halves, lanes = data.view(U16).reshape(-1, 2, 2), np.arange(len(data))  # [lane, new or expected, half]
    narrow = on_edge & np.equal(*halves[lanes, :, 1 - inner].T)
    places, pairs = addresses + 2 * inner, halves[lanes, :, inner].view(U32).ravel()
    found = np.empty(addresses.shape, U32)
    found[~narrow] = memory.update(addresses[~narrow], 4, data[~narrow], compare_and_swap)
    found[narrow] = memory.update(places[narrow], 2, pairs[narrow], compare_and_swap) << 16 * inner[narrow]
    return found


def _edges(memory: GlobalMemory, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Says which dwords have just one half in a tensor, and gives 1 where that is the high half."""
    low, high = memory.holds(addresses, 2), memory.holds(addresses + 2, 2)
    return low != high, high.astype(U32)

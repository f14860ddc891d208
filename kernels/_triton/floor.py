"""The floor of a memory-bound operation: a kernel that does nothing but read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels._triton.launch import launch

# Tuned on an H200, where no other block or number of warps was faster by 1% at any production size.
_BLOCK = 1 << 11


@triton.jit
def _read_only(checksums: tl.tensor, tensors: tl.tuple, SIZES: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words = tl.zeros((BLOCK,), tl.int32)
    for i in tl.static_range(len(tensors)):
        words += tl.load(tensors[i] + index, index < SIZES[i], 0, eviction_policy="evict_first")
    tl.store(checksums + tl.program_id(0), tl.sum(words))


def read_only(*tensors: Tensor) -> Tensor:
    """Reads every byte once, in one launch. The partial sums that it returns keep the loads alive."""
    for tensor in tensors:
        if not tensor.is_contiguous() or tensor.nbytes % 4 or tensor.data_ptr() % 4:
            raise ValueError("read_only takes contiguous tensors of whole, aligned 32-bit words")
    words = tuple(tensor.view(-1).view(torch.int32) for tensor in tensors)
    sizes = tuple(map(len, words))
    checksums = words[0].new_empty(triton.cdiv(max(sizes), _BLOCK))
    launch(_read_only, len(checksums), checksums, words, sizes, _BLOCK, num_warps=4)
    return checksums

"""The adapter of `torch._scaled_mm`. It pads with zeros and maps layouts, and does no arithmetic."""

from functools import partial

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import package, target
from kernelproof.kernels._registry import Kernel, Unavailable
from kernelproof.kernels._torch.arithmetic import indexable

_ALIGNMENT = 16  # of N, K and each address; under block scales, of M too
# cuBLAS reads a row of block scales as if it were padded to four, and torch passes it on unpadded.
_BLOCK_K = 4 * _validate.BLOCK
_FIRST_BLOCK_CUDA = (12, 9)


def load(device: str, fp8: torch.dtype, *, blocked: bool) -> Kernel:
    """Gives the kernel once a trial call has worked, or raises Unavailable."""
    architecture = target.architecture(device)
    if architecture and (native := target.native_fp8(architecture)) != fp8:
        raise Unavailable(
            f"wrong architecture: torch._scaled_mm takes {native or 'no FP8'} on {architecture}, not {fp8}"
        )
    if blocked and architecture != "sm_90":
        raise Unavailable(
            "wrong architecture: torch._scaled_mm takes 128×128 block scales on sm_90, "
            f"not on {architecture or 'a CPU'}"
        )
    if blocked and tuple(map(int, str(torch.version.cuda).split(".")[:2])) < _FIRST_BLOCK_CUDA:
        raise Unavailable(f"old CUDA: block scales need 12.9 or later, not {torch.version.cuda}")
    kernel = partial(multiply, blocked=blocked)
    codes = torch.zeros(128, 128, device=device).to(fp8)
    scales = (torch.ones(shape, device=device) for shape in ([(128, 1), (1, 1)] if blocked else [128, 128]))
    try:
        kernel(codes, codes, *scales)
    except (RuntimeError, ValueError) as error:
        kind = "block" if blocked else "row"
        place = f"{architecture}: {package.cause(error)}" if architecture else "a CPU"
        raise Unavailable(
            f"no such operator: torch {torch.__version__} takes no {kind} scales on {place}"
        ) from None
    return kernel


def multiply(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, blocked: bool) -> Tensor:
    _validate.w8a8(x, weight, x_scale, weight_scale, blocked=blocked)
    m, n = len(x), len(weight)
    tokens, k = (_ALIGNMENT, _BLOCK_K) if blocked else (1, _ALIGNMENT)
    x, weight = _padded(x, tokens, k), _padded(weight, _ALIGNMENT, k)
    if blocked:  # the tokens' scales are column-major, and the weights' are transposed as the weights are
        blocks = k // _validate.BLOCK
        scales = _padded(x_scale.T, blocks, tokens).T, _padded(weight_scale, 1, blocks).T
    else:
        scales = _padded(x_scale[:, None], 1, 1), _padded(weight_scale[None], 1, _ALIGNMENT)
    result = torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=False)
    return result[:m, :n].contiguous()


def _padded(matrix: Tensor, *multiples: int) -> Tensor:
    """Gives the matrix row-major, aligned and padded with zeros to those multiples, copying if needed."""
    rows, columns = (size + -size % multiple for size, multiple in zip(matrix.shape, multiples, strict=True))
    if (matrix.shape, matrix.stride(), matrix.data_ptr() % _ALIGNMENT) == ((rows, columns), (columns, 1), 0):
        return matrix
    source = indexable(matrix)
    padded = source.new_zeros((rows, columns))
    padded[: len(matrix), : matrix.shape[1]] = source
    return padded.view(matrix.dtype)

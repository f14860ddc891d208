"""The MXFP4 GEMM in assembly: the binaries of `gemm_a4w4_asm`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import asm_launch, package
from kernelproof.kernels._aiter.asm_launch import Row
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.shuffles import padded, shuffled_scales, shuffled_weight
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_ARCHITECTURE = "gfx950"
_THREADS = 256
_K_TILE = 256
_OUT_ROWS = 32  # AITER pads the output's rows to a multiple of this
_COLUMNS = 32  # the binaries store columns in runs of so many
_LEAST_N_TILE = 128
_LOG2_SPLITS = (1, 2, 3, 4)  # that the launcher tries
_FIELDS = (
    *(f"ptr_{name}" for name in ("D", "C", "A", "B", "ScaleA", "ScaleB")),
    *(f"stride_{name}{axis}" for name in ("D", "C", "A", "B", "ScaleA", "ScaleB") for axis in (0, 1)),
    *("alpha", "beta", "M", "N", "K", "log2_k_split"),
)


def table() -> list[Row]:
    return asm_launch.table(_ARCHITECTURE, "f4gemm", "f4gemm_bf16_per1x32Fp4.csv")


def _tile(binary: Row) -> tuple[int, int]:
    columns = {name.lower(): text for name, text in binary.columns.items()}  # later versions have capitals
    return int(columns["tile_m"]), int(columns["tile_n"])


def _settings() -> dict[str, tuple[Row, int]]:
    """Gives each choice's binary, and the logarithm of its splits of K."""
    return {
        binary.path.stem + (f"-split{1 << log2}" if log2 else ""): (binary, log2)
        for binary in table()
        for log2 in (0, *(_LOG2_SPLITS if binary.number("splitK") else ()))
    }


def choices(architecture: str) -> Iterator[Choice]:
    for name, (binary, log2) in _settings().items() if architecture == _ARCHITECTURE else ():
        m, n = _tile(binary)
        k = max(3 * _K_TILE, _K_TILE << log2)
        # One probe runs at each large shape. They cross the tile's edges.
        crossing = [{"m": m + 13, "n": n, "k": k}, {"m": 3, "n": 2 * n, "k": _K_TILE << log2}]
        ragged = [] if log2 else [{"m": 5, "n": n + _COLUMNS, "k": _K_TILE}]
        keys = {
            "shapes": [{"m": 3, "n": n, "k": _K_TILE << min(log2, 1)}],
            "large_shapes": crossing + ragged,
            "layouts": ["contiguous"],
        }
        yield Choice(name, "gemm_mxfp4_bf16_splits" if log2 else "gemm_mxfp4", keys, (binary.path,))


def gemm_mxfp4(target: Target) -> Kernel:
    """Gives a kernel that pads K with zeros to whole tiles, since the binaries have no mask for it.

    With no choice it also pads N, and of the binaries that AITER's heuristic may take, it takes the one
    whose tiles cover the result most tightly.
    """
    target.require_amd(_ARCHITECTURE, fp8=False)
    binaries = [each for each in table() if each.number("bpreshuffle") and not each.number("splitK")]
    chosen, log2_splits = _settings()[target.choice] if target.choice else (None, 0)
    multiply = launcher() if target.emulated else _wrapper(target)

    def kernel(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
        _validate.fp4_gemm(x, weight, x_scale, weight_scale, 32, torch.uint8)
        m, n = len(x), len(weight)
        x = padded(x, 1, _K_TILE // 2)
        weight = padded(weight, _COLUMNS if chosen else _LEAST_N_TILE, _K_TILE // 2)
        binary = chosen or _tightest(binaries, m, len(weight))
        out = x.new_empty((m + -m % _OUT_ROWS, len(weight)), dtype=torch.bfloat16)
        is_shuffled = bool(binary.number("bpreshuffle"))
        operands = x, shuffled_weight(weight) if is_shuffled else weight
        scales = shuffled_scales(x_scale), shuffled_scales(weight_scale)
        multiply(*operands, *scales, out, binary.name, bpreshuffle=is_shuffled, log2_k_split=log2_splits)
        return out[:m, :n].contiguous()

    if target.emulated:
        return kernel
    codes = torch.zeros((1, 16), dtype=torch.uint8, device=target.device)
    return package.warmed_up(kernel, codes, codes, codes[:, :1], codes[:, :1])


def _tightest(binaries: list[Row], m: int, n: int) -> Row:
    tiles = {_tile(each): each for each in binaries if n % _tile(each)[1] == 0}
    return tiles[min(tiles, key=lambda tile: (-m % tile[0], -tile[0] * tile[1]))]


def _wrapper(target: Target) -> Kernel:
    multiply = package.operator(target, "gemm_a4w4_asm", "gemm_op_a4w4")

    def with_dtypes(*operands: Any, **keywords: int) -> None:
        dtypes = (*[torch.float4_e2m1fn_x2] * 2, *[torch.float8_e8m0fnu] * 2)
        multiply(
            *(x.view(each) for x, each in zip(operands, dtypes, strict=False)), *operands[4:], **keywords
        )

    return with_dtypes


def launcher() -> Kernel:
    """Gives `gemm_a4w4_asm` for a named binary and no bias, which does what AITER's C++ launcher does."""
    assembly = asm_launch.Launcher.read("py_itfs_cu/asm_gemm_a4w4.cu", _FIELDS)
    binaries = {each.name: each for each in table()}

    def gemm_a4w4_asm(
        A: Tensor,
        B: Tensor,
        A_scale: Tensor,
        B_scale: Tensor,
        out: Tensor,
        kernelName: str,
        bpreshuffle: bool = True,
        log2_k_split: int = 0,
    ) -> Tensor:
        binary, (m, n, k) = binaries[kernelName], (len(A), len(B), 2 * A.shape[1])
        (height, width), log2 = _tile(binary), log2_k_split * binary.number("splitK")
        if log2:
            out.zero_()
        depth = -(-(k >> log2) // _K_TILE) * _K_TILE
        tensors = {"A": A, "B": B, "ScaleA": A_scale, "ScaleB": B_scale}
        fields: dict[str, Tensor | float] = {
            **{f"ptr_{name}": each for name, each in tensors.items()},
            "ptr_D": out,
            "alpha": 1.0,
            "stride_C0": out.stride(0),
            "stride_A0": 2 * A.stride(0),
            "stride_B0": 2 * B.stride(0),
            "stride_ScaleA0": A_scale.stride(0),
            "stride_ScaleB0": B_scale.stride(0),
            "log2_k_split": log2,
        }
        grid = -(-n // width), -(-m // height), -(-k // depth)
        assembly.launch(binary.path, binary.name, grid, _THREADS, M=m, N=n, K=k, **fields)
        return out

    return gemm_a4w4_asm

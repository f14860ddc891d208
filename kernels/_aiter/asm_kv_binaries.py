"""AITER's paged attention in assembly: the table of its binaries, and their launch on an emulated GPU."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kernelproof.kernels._aiter import asm_launch
from kernelproof.kernels._aiter.choice import no_binary
from kernelproof.kernels._registry import Kernel

_TYPES = {
    "bf16": (torch.bfloat16,),
    "fp16": (torch.float16,),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    "int8": (torch.int8, torch.uint8),
}
_THREADS = 256
_FIELDS = (
    *(f"ptr_{name}" for name in ("O", "Q", "K", "V", "BT", "CL", "KQ", "VQ", "QTP")),
    *("sclg2e", "mblk", "kv_nheads", "Qs", "Bs", "KVs", "mtp", "GQA"),
)


@dataclass(frozen=True)
class Binary:
    name: str
    path: Path
    query_type: str
    cache_type: str
    group: int  # the most query heads for each KV head
    queries: int  # 0 to decode, 1 for any few queries a request, or else 10 more than their number
    causal: bool
    precision: int  # AITER's high_precision
    block_size: int


def table(architecture: str) -> list[Binary]:
    """Gives the binaries that `pa_fwd_asm` chooses from."""
    return [
        Binary(
            row.name,
            row.path,
            row.columns["qType"],
            row.columns["kvType"],
            row.number("Gqa"),
            row.number("Mtp"),
            bool(row.number("Msk")),
            row.number("Hp"),
            row.number("blkSz"),
        )
        for row in asm_launch.table(architecture, "pa", "pa_asm.csv")
        if row.columns.get("ps", "0") == "0"  # the persistent kernels have another entry point
    ]


def choose(
    binaries: list[Binary], q: Tensor, k: Tensor, most_queries: int, precision: int, pinned: str | None = None
) -> Binary:
    """Gives the binary of exactly this precision that AITER chooses. `k` has AITER's layout.

    For its default precision of 1, AITER takes whichever precision comes first in a hash table.
    """
    group, block_size = q.shape[1] // k.shape[1], k.shape[3]
    fitting = [
        each
        for each in binaries
        if q.dtype in _TYPES[each.query_type]
        and k.dtype in _TYPES[each.cache_type]
        and (each.causal, each.precision, each.block_size) == (most_queries > 1, precision, block_size)
    ]
    for queries in (most_queries + 10, 1) if most_queries > 1 else (0,):
        for room in (group, group + -group % 8):
            if found := [each for each in fitting if (each.queries, each.group) == (queries, room)]:
                return found[0]
    raise no_binary(
        f"{q.dtype} queries, {most_queries} in a request, with {group} heads to a KV head "
        f"and a {k.dtype} cache whose block_size is {block_size}, at precision {precision}",
        pinned,
    )


def launcher(binaries: list[Binary]) -> Kernel:
    """Gives a function with the signature of `pa_fwd_asm`, which does what AITER's C++ launcher does."""
    assembly = asm_launch.Launcher.read("py_itfs_cu/asm_pa.cu", _FIELDS)

    def pa_fwd_asm(
        Q: Tensor,
        K: Tensor,
        V: Tensor,
        block_tables: Tensor,
        context_lens: Tensor,
        block_tables_stride0: int,
        max_qlen: int = 1,
        K_QScale: Tensor | None = None,
        V_QScale: Tensor | None = None,
        out_: Tensor | None = None,
        qo_indptr: Tensor | None = None,
        high_precision: int = 1,
        kernelName: str | None = None,
    ) -> Tensor:
        named = (each for each in binaries if each.name == kernelName)
        binary = next(named) if kernelName else choose(binaries, Q, K, max_qlen, high_precision)
        out = torch.empty_like(Q) if out_ is None else out_
        tensors = {"O": out, "Q": Q, "K": K, "V": V, "BT": block_tables, "CL": context_lens}
        optional = {"KQ": K_QScale, "VQ": V_QScale, "QTP": qo_indptr}
        fields = {
            **{f"ptr_{name}": x for name, x in (tensors | optional).items()},
            "sclg2e": math.log2(math.e) / math.sqrt(Q.shape[2]),
            "mblk": block_tables_stride0,
            "kv_nheads": K.shape[1],
            "Qs": Q.stride(0) * Q.itemsize,
            "Bs": K.stride(0) * K.itemsize,
            "KVs": K.stride(1) * K.itemsize,
            "mtp": max_qlen - 1,
            "GQA": Q.shape[1] // K.shape[1],
        }
        assembly.launch(binary.path, binary.name, (K.shape[1], len(context_lens)), _THREADS, **fields)
        return out

    return pa_fwd_asm

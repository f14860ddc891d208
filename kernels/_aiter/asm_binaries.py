"""AITER's paged attention in assembly: the table of its binaries, and their launch on an emulated GPU."""

import csv
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kernelproof import amd
from kernelproof.kernels._aiter import package
from kernelproof.kernels._aiter.target import require_disassembler
from kernelproof.kernels._registry import Kernel, Unavailable

_TYPES = {
    "bf16": (torch.bfloat16,),
    "fp16": (torch.float16,),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    "int8": (torch.int8, torch.uint8),
}
_THREADS = 256
_SLOT = 16  # bytes, to which every argument is padded
# The fields of the launcher's KernelArgs in any known version, as struct packs them.
_FIELDS = {
    **dict.fromkeys((f"ptr_{name}" for name in ("O", "Q", "K", "V", "BT", "CL", "KQ", "VQ", "QTP")), "Q"),
    **dict.fromkeys(("mblk", "kv_nheads", "Qs", "Bs", "KVs", "mtp", "GQA"), "I"),
    "sclg2e": "f",
}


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
    """The binaries that `pa_fwd_asm` chooses from."""
    file = package.shipped("hsa", architecture, "pa", "pa_asm.csv")
    return [
        Binary(
            row["knl_name"],
            file.with_name(row.get("co_name") or row["knl_file"]),
            row["qType"],
            row["kvType"],
            int(row["Gqa"]),
            int(row["Mtp"]),
            bool(int(row["Msk"])),
            int(row["Hp"]),
            int(row["blkSz"]),
        )
        for row in csv.DictReader(file.read_text().splitlines())
        if row.get("ps", "0") == "0"  # the persistent kernels have another entry point
    ]


def choose(binaries: list[Binary], q: Tensor, k: Tensor, most_queries: int, precision: int) -> Binary:
    """The binary that AITER chooses, where `k` has its layout. The precision must be the binary's own.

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
    raise ValueError(
        f"AITER has no assembly at precision {precision} for {q.dtype} queries, {most_queries} in a request, "
        f"with {group} heads to a KV head and a {k.dtype} cache whose block_size is {block_size}"
    )


def launcher(binaries: list[Binary]) -> Kernel:
    """Gives a function with the signature of `pa_fwd_asm`, which does what AITER's C++ launcher does."""
    require_disassembler()
    layout = _layout(package.shipped("csrc", "py_itfs_cu", "asm_pa.cu").read_text())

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
            **{f"ptr_{name}": 0 if x is None else x.data_ptr() for name, x in (tensors | optional).items()},
            "sclg2e": math.log2(math.e) / math.sqrt(Q.shape[2]),
            "mblk": block_tables_stride0,
            "kv_nheads": K.shape[1],
            "Qs": Q.stride(0) * Q.itemsize,
            "Bs": K.stride(0) * K.itemsize,
            "KVs": K.stride(1) * K.itemsize,
            "mtp": max_qlen - 1,
            "GQA": Q.shape[1] // K.shape[1],
        }
        segment = b"".join(
            struct.pack(f"<{_FIELDS[name]}", fields[name]).ljust(_SLOT, b"\0") for name in layout
        )
        amd.launch(binary.path, binary.name, (K.shape[1], len(context_lens), 1), (_THREADS, 1, 1), segment)
        return out

    return pa_fwd_asm


def _layout(launcher_source: str) -> list[str]:
    """The arguments in order. It is read from the launcher, since it changes between versions."""
    found = re.search(r"struct __attribute__\(\(packed\)\) KernelArgs\s*\{(.*?)\}", launcher_source, re.S)
    if not found:
        raise Unavailable("unknown AITER: its asm_pa.cu has no struct KernelArgs")
    names = [name for name in re.findall(r"(\w+);", found[1]) if not name.startswith("_p")]
    if unknown := [name for name in names if name not in _FIELDS]:
        raise Unavailable(f"unknown AITER: its assembly paged attention takes {', '.join(unknown)}")
    return names

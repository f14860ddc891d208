"""AITER's MLA decoding in assembly: its binaries, and their launch on an emulated GPU."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from kernelproof.kernels._aiter import package
from kernelproof.kernels._aiter.asm_launch import Launcher
from kernelproof.kernels._aiter.choice import no_binary
from kernelproof.kernels._registry import Kernel, Unavailable

_SOURCE = "py_itfs_cu/asm_mla.cu"
_THREADS = 256
ROWS = 128  # the queries times heads that one workgroup takes
_POINTERS = ("R", "LSE", "Q", "KV", "LTP", "LTD", "LTL", "QTP", "STP", "RP", "QSCALE", "KVSCALE")
_NUMBERS = ("scalar", "s_MQA", "s_kv_split", "s_Q_Bs", "s_Bs", "s_log2_plen", "out_16_nosplit")


@dataclass(frozen=True)
class Binary:
    operation: str
    heads: int
    queries: int  # the most in a request
    stem: str

    @property
    def persistent(self) -> bool:
        return self.stem.endswith("_ps")

    def path(self, architecture: str) -> Path:
        return package.shipped("hsa", architecture, "mla", f"{self.stem}.co")


# The launcher has no table, but takes the first of these that fits.
_BINARIES = (
    Binary("mla_decode", 16, 1, "mla_dec_stage1_bf16_a16w16_subQ16_mqa16"),
    Binary("mla_decode", 16, 4, "mla_a16w16_qh16_m16x4_n16x1_coex0_mask1"),
    Binary("mla_decode", 16, 8, "mla_a16w16_qh16_m32x4_n16x1_coex0_mask1"),
    Binary("mla_decode", 128, 4, "mla_dec_stage1_bf16_a16w16_subQ128_mqa128"),
    Binary("mla_decode", 16, 4, "mla_a16w16_qh16_m16x4_n16x1_coex0_mask1_ps"),
    Binary("mla_decode_fp8", 16, 4, "mla_a16w8_qh16_m16x4_n16x1_coex0_mask1_ps"),
    *(
        Binary("mla_decode_fp8_q", 16, queries, f"mla_a8w8_qh16_qseqlen{queries}_gqaratio16{mode}")
        for mode in ("", "_ps")
        for queries in (1, 2, 4)
    ),
    Binary("mla_decode_fp8_q", 128, 4, "mla_a8w8_qh128_m32x4_n16x2_msk1"),
    Binary("mla_decode_fp8_q", 128, 4, "mla_a8w8_qh128_m32x4_n16x2_msk0_ps"),
)


def table() -> tuple[Binary, ...]:
    """Gives the binaries that `mla_decode_fwd` chooses from, if the installed launcher names them all."""
    source = package.shipped("csrc", *_SOURCE.split("/")).read_text()
    if not all(f"/mla/{each.stem}.co" in source for each in _BINARIES):
        raise Unavailable("unknown AITER: its asm_mla.cu chooses among other binaries than that of 0.1.7")
    return _BINARIES


def choose(q: Tensor, kv: Tensor, queries: int, persistent: bool, pinned: str | None = None) -> Binary:
    """Gives the binary that AITER takes for up to so many queries a request. It must be the pinned one."""
    operation = "mla_decode" + "_fp8" * (kv.itemsize == 1) + "_q" * (q.itemsize == 1)
    alike = (
        x for x in _BINARIES if (x.operation, x.heads, x.persistent) == (operation, q.shape[1], persistent)
    )
    binary = next((each for each in alike if queries <= each.queries), None)
    if binary and pinned in (None, binary.stem):
        return binary
    instead = f"; AITER takes {binary.stem} for those" if binary else ""
    raise no_binary(f"{q.shape[1]} heads of {q.dtype} and {queries} queries in a request{instead}", pinned)


def first_stage(architecture: str) -> Kernel:
    """Gives a function with the signature of `mla_decode_stage1_asm_fwd`, which does what its C++ does."""
    launcher = Launcher.read(_SOURCE, [*(f"ptr_{name}" for name in _POINTERS), *_NUMBERS])

    def launch(
        q: Tensor,
        kv: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_last_page_lens: Tensor,
        splits_indptr: Tensor | None,
        work_meta_data: Tensor | None,
        work_indptr: Tensor | None,
        work_info_set: Tensor | None,
        max_seqlen_q: int,
        softmax_scale: float,
        parts: Tensor,
        lses: Tensor,
        out: Tensor,
        q_scale: Tensor | None,
        kv_scale: Tensor | None,
    ) -> None:
        rows, splits = q.shape[1] * max_seqlen_q, parts.shape[1]
        binary = choose(q, kv, max_seqlen_q, persistent=splits_indptr is None)
        grid = (
            (-(-rows // ROWS), len(qo_indptr) - 1, splits) if work_indptr is None else (len(work_indptr) - 1,)
        )
        plan = work_meta_data if splits_indptr is None else splits_indptr
        pages = kv_indptr, kv_indices, kv_last_page_lens
        pointers = parts, lses, q, kv, *pages, qo_indptr, plan, out, q_scale, kv_scale
        launcher.launch(
            *(binary.path(architecture), None, grid, _THREADS),
            **{f"ptr_{name}": each for name, each in zip(_POINTERS, pointers, strict=True)},
            scalar=softmax_scale,
            s_MQA=rows,
            s_kv_split=splits,
            s_Q_Bs=q.stride(0) * q.itemsize * max_seqlen_q,
            s_Bs=kv.stride(0) * kv.itemsize,
            s_log2_plen=kv.shape[1].bit_length() - 1,
            out_16_nosplit=splits,
        )

    return launch

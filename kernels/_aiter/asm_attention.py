"""Flash attention in assembly (`fmha_v3_fwd`), which has no sinks and no window."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.asm_launch import Launcher
from kernelproof.kernels._aiter.choice import Choice, no_binary
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel, Unavailable

_Starts = tuple[Tensor, Tensor] | None  # of the queries and the keys of a ragged batch
_STEM = re.compile(r"fwd_hd(128|192)(?:_hd128|x128)?_bf16(_causal)?(?:_(rtne|rtna|rtz))?(_group)?")
_ROUNDINGS = ("rtne", "rtna", "rtz")  # by AITER's how_v3_bf16_cvt
_VALUE_SIZE = 128
_MOST_FOR_RAGGED = 128  # queries; only past that does `flash_attn_func` take the assembly
_MI300_UNITS = 304
# The lengths and the queries of two batches, by whether a binary is ragged and whether it is causal.
_BATCHES = {
    (True, True): (([45], [20]), ([270, 5], [260, 5])),
    (True, False): (([45], [20]), ([135, 5], [260, 9])),
    (False, True): (([131], [129]), ([270] * 2, [260] * 2)),
    (False, False): (([45], [129]), ([135] * 2, [260] * 2)),
}
_PROBES = ["every-position-counts", "one-position-each", "two-keys", "sharp-logits", "offset-logits"]
_STRIDES = {"q": "s_", "k": "s_k_", "v": "s_v_", "o": "s_o_"}  # the prefixes of their fields
_FIELDS = (
    *(f"ptr_{name}" for name in ("o", "q", "k", "v", "lse", "qseq", "kseq", "qseq_padding", "kseq_padding")),
    *(prefix + axis for prefix in _STRIDES.values() for axis in ("Bs", "Seqs", "Hs")),
    *("scalar", "s_seq_len", "s_Ts", "s_gqa", "s_opt", "s_lse", "s_lse_Hs", "s_kv_seq_len"),
    *("s_qk_head_dim", "s_v_head_dim", "s_q_head_num"),
    *(field.format(x) for x in "qkv" for field in ("ptr_{}_descale", "s_descale_{}_Bs", "s_descale_{}_Hs")),
)


@dataclass(frozen=True)
class _Binary:
    path: Path
    product: str  # MI300 or MI308, or empty on gfx950
    head_size: int
    causal: bool
    rounding: str | None  # None on gfx950, which has only one
    ragged: bool

    @property
    def name(self) -> str:
        return f"{self.product}-{self.path.stem}".lstrip("-")


def _binaries(architecture: str) -> list[_Binary]:
    """Gives the binaries that AITER chooses from. Not every version has a table, so their names are read."""
    folder = package.shipped("hsa", architecture, "fmha_v3_fwd")
    return [
        _Binary(path, "".join(path.relative_to(folder).parts[:-1]), int(m[1]), bool(m[2]), m[3], bool(m[4]))
        for path in sorted(folder.rglob("*.co"))
        if (m := _STEM.fullmatch(path.stem)) and bool(m[3]) == (architecture == "gfx942")
    ]


def choices(architecture: str) -> Iterator[Choice]:
    """Yields each binary. Its probes run at a small batch, and the first also at two tiles of queries."""
    for each in _binaries(architecture):
        sizes = {"head_size": each.head_size, "value_size": _VALUE_SIZE, "kv_heads": 1, "dtype": "bf16"}
        small, large = (
            {"lengths": lengths, "queries": queries, "heads": heads, "causal": each.causal, **sizes}
            for heads, (lengths, queries) in enumerate(_BATCHES[each.ragged, each.causal], 1)
        )
        contract = "attention_prefill_truncated" if each.rounding == "rtz" else "attention_prefill"
        keys = {"shapes": [small], "probe_shapes": [large], "probes": _PROBES}
        yield Choice(each.name, contract, keys, (each.path,))


def attention(target: Target) -> Kernel:
    target.require_amd(fp8=False)
    binaries = _usable(target)
    if target.emulated:
        launcher = Launcher.read("include/mha_fwd.h", _FIELDS, "fmha_fwd_v3_args")
        attend = partial(_launch, launcher)
    else:
        attend = partial(_through_aiter, package.module_with(target, "flash_attn_varlen_func", "mha"))

    def kernel(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        softmax_scale: float,
        causal: bool,
        window: int,
        sinks: Tensor,
    ) -> Tensor:
        """Reads the lengths on the host, so it cannot be captured in a graph."""
        _validate.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window, sinks)
        arguments.require_contiguous(1, q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        if window or not sinks.isneginf().all() or (q.dtype, v.shape[2]) != (torch.bfloat16, _VALUE_SIZE):
            raise ValueError(
                f"AITER's assembly needs bfloat16, values of {_VALUE_SIZE}, no sinks and no window"
            )
        queries, lengths = (set(each.diff().tolist()) for each in (cu_seqlens_q, cu_seqlens_k))
        is_uniform = len(queries) == len(lengths) == 1 and max(queries) > _MOST_FOR_RAGGED
        wanted = q.shape[2], causal and max(queries) > 1
        fitting = [x for x in binaries if (x.head_size, x.causal) == wanted and (x.ragged or is_uniform)]
        if not fitting:
            mask = "a causal mask" if wanted[1] else "no mask"
            raise no_binary(f"these lengths, {mask} and a head size of {q.shape[2]}", target.choice)
        if (binary := min(fitting, key=lambda each: each.ragged)).ragged:
            return attend(binary, q, k, v, (cu_seqlens_q, cu_seqlens_k), softmax_scale)
        q, k, v = (x.unflatten(0, (len(cu_seqlens_q) - 1, -1)) for x in (q, k, v))
        return attend(binary, q, k, v, None, softmax_scale).flatten(0, 1)

    if target.emulated:
        return kernel
    first = binaries[0]
    x = torch.zeros((256, 1, first.head_size), dtype=torch.bfloat16, device=target.device)
    starts = x.new_tensor([0, 256], dtype=torch.int32)
    sinks = x.new_full((1,), -torch.inf, dtype=torch.float32)
    return package.warmed_up(kernel, x, x, x[..., :_VALUE_SIZE], starts, starts, 1.0, first.causal, 0, sinks)


def _usable(target: Target) -> list[_Binary]:
    """Gives the binaries for this GPU and this contract. AITER's default rounds ties away from zero."""
    if target.has_sinks_or_window:
        raise Unavailable("it has no sinks and no window; name the contract attention_prefill")
    found, sizes = _binaries(target.architecture), {shape["head_size"] for shape in target.shapes}
    if sizes and sizes.isdisjoint(each.head_size for each in found):
        raise Unavailable(
            f"wrong architecture: AITER has no binary for a head size of {min(sizes)} "
            f"on {target.architecture}"
        )
    if target.choice:
        found = [each for each in found if each.name == target.choice]
    else:
        rounding = "rtz" if target.variant == "truncated-result" else "rtna"
        found = [each for each in found if each.rounding in (None, rounding)]
    if target.rocm or not target.choice:
        is_mi308 = (
            target.rocm
            and torch.cuda.get_device_properties(target.device).multi_processor_count < _MI300_UNITS
        )
        found = [each for each in found if each.product in ("", "MI308" if is_mi308 else "MI300")]
    if not found:
        raise Unavailable(f"wrong architecture: AITER has no such binary for this {target.architecture}")
    return found


def _through_aiter(
    module: ModuleType, binary: _Binary, q: Tensor, k: Tensor, v: Tensor, starts: _Starts, scale: float
) -> Tensor:
    rounding = _ROUNDINGS.index(binary.rounding or "rtna")
    keywords = {"softmax_scale": scale, "causal": binary.causal, "how_v3_bf16_cvt": rounding}
    if starts is None:
        return module.flash_attn_func(q, k, v, **keywords)
    return module.flash_attn_varlen_func(q, k, v, *starts, *(int(x.diff().max()) for x in starts), **keywords)


def _launch(
    launcher: Launcher, binary: _Binary, q: Tensor, k: Tensor, v: Tensor, starts: _Starts, scale: float
) -> Tensor:
    """Does what AITER's C++ launcher does. The tensors have an axis of requests unless `starts` is given."""
    out = q.new_empty((*q.shape[:-1], _VALUE_SIZE))
    (tokens, heads, head_size), (keys, kv_heads, _) = q.shape[-3:], k.shape[-3:]
    fields: dict[str, Tensor | float] = {}
    for (name, prefix), x in zip(_STRIDES.items(), (q, k, v, out), strict=True):
        strides = zip(("Hs", "Seqs", "Bs"), x.stride()[-2::-1], strict=False)
        fields |= {f"ptr_{name}": x} | {prefix + axis: stride * x.itemsize for axis, stride in strides}
    for name, x in zip("qk", starts or (), strict=False):
        fields |= {f"ptr_{name}seq": x, f"ptr_{name}seq_padding": x}
    tile, threads = (256, 512) if head_size == 128 else (128, 256)
    # A workgroup takes a tile from each end of a causal request, but for gfx942's binaries of 192.
    is_plain = bool(binary.product) and head_size == 192
    tiles = -(-tokens // (tile * (2 if binary.causal and not is_plain else 1)))
    if starts:
        grid = heads, len(starts[0]) - 1, tiles
    else:
        grid = (heads, tiles, len(q)) if is_plain else (tiles, heads, len(q))
    launcher.launch(
        *(binary.path, None, grid, threads),
        scalar=scale,
        s_seq_len=tokens,
        s_kv_seq_len=keys,
        s_Ts=tile * q.stride(-3) * q.itemsize,
        s_gqa=heads // kv_heads,
        s_opt=0 if is_plain else 3 if binary.causal and (heads % 8 or tokens > 16384) else 5,
        s_qk_head_dim=head_size,
        s_v_head_dim=_VALUE_SIZE,
        s_q_head_num=heads,
        **fields,
    )
    return out

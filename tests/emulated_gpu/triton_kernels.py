"""Triton kernels for `magnitude`, each with the verdict that its compiled code deserves."""

import contextlib

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kernelproof import formula as kp


@kp.operation({"x": kp.activations(1, "k")}, shapes=[{"k": 256}, {"k": 5}])
def magnitude(x):
    return kp.bf16(kp.where(x < 0, -x, x))


@triton.jit
def _magnitude(x, y, size, WAY: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 1024)
    i = tl.arange(0, BLOCK)
    values = tl.load(x + i, i < size + (WAY == "overread"), 0.0).to(tl.float32)
    result = tl.where(values < 0, -values, values)
    if WAY == "python_and":  # an interpreter takes the truth of a whole tensor
        result = tl.where((i < 128) and (values < 0), -values, values)
    elif WAY == "python_not":
        result = tl.where(not (values < 0), values, -values)
    elif WAY == "libdevice":
        result = tl.where(values < 0, libdevice.copysign(values, tl.abs(values)), values)
    elif WAY == "unknown":
        result = tl.inline_asm_elementwise("v_lerp_u8 $0, $1, $1, $1", "=v,v", [result], tl.float32, True, 1)
    elif WAY == "guess":  # right only if the reciprocal of 3 is rounded to nearest
        third = tl.inline_asm_elementwise("v_rcp_f32 $0, $1", "=v,v", [i * 0 + 3.0], tl.float32, True, 1)
        result = tl.where(third == 1 / 3, result, 7.0)
    elif WAY == "harmless_guess":
        result = tl.where(tl.exp2(i * 0.001 * size) > 0.5, result, 7.0)
    elif WAY == "endless":
        while size % 2 == 1:
            tl.store(y + i, result, i < size, cache_modifier=".wt")
    elif WAY == "race" or WAY == "barrier":  # each wave reads back what another has stored
        other = tl.load(x + size - 1 - i, i < size).to(tl.float32)
        tl.store(y + size - 1 - i, other, i < size)
        if WAY == "barrier":
            tl.debug_barrier()
        values = tl.load(y + i, i < size, volatile=True).to(tl.float32)
        result = tl.where(values < 0, -values, values)
        if WAY == "barrier":
            tl.debug_barrier()
    tl.store(y + i, result, i < size)


@triton.jit
def _magnitude_into_zeros(x, y, size, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    values, before = tl.load(x + i, i < size), tl.load(y + i, i < size)
    tl.store(y + i, tl.where(before == 0, tl.where(values < 0, -values, values), 2 * before), i < size)


def _tuned(kernel, *blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": each}) for each in blocks], key=[], **options)(kernel)


def _kernel(*way, launcher=_magnitude, make=torch.empty_like, **block):
    def kernel(x):
        x = x.contiguous()
        y = make(x)
        launcher[(1,)](x, y, x.numel(), *way, **block)
        return y

    return kernel


plain, python_and, python_not, with_libdevice, overread, unknown, guess, harmless_guess, endless = (
    _kernel(way, BLOCK=256)
    for way in (
        *("plain", "python_and", "python_not", "libdevice", "overread"),
        *("unknown", "guess", "harmless_guess", "endless"),
    )
)
race, barrier = _kernel("race", BLOCK=256), _kernel("barrier", BLOCK=256)
good_configs = _kernel("plain", launcher=_tuned(_magnitude, 1024, 256, 512))  # the first does not compile
bad_first_config = _kernel("plain", launcher=_tuned(_magnitude, 128, 256))
bad_last_config = _kernel("plain", launcher=_tuned(_magnitude, 256, 512, 128))
pruned_config = _kernel(
    "plain",
    launcher=_tuned(
        _magnitude, 256, 128, prune_configs_by={"early_config_prune": lambda all, *_, **__: all[:1]}
    ),
)
spoilt_by_tuning = _kernel(
    launcher=_tuned(_magnitude_into_zeros, 256, 512), make=lambda x: torch.zeros_like(x)
)
restored_in_tuning = _kernel(
    launcher=_tuned(_magnitude_into_zeros, 256, 512, restore_value=["y"]), make=lambda x: torch.zeros_like(x)
)


_reads_its_config = _tuned(_magnitude, 256, 512)


def reads_its_config(x):
    y = _kernel("plain", launcher=_reads_its_config)(x)
    assert _reads_its_config.best_config.kwargs["BLOCK"] in (256, 512)
    return y


def torch_only(x):
    return torch.where(x < 0, -x, x)


def behind_a_fallback(x):
    return python_and(x) if x.is_cuda and torch.cuda.is_available() else torch_only(x)


def broken_behind_a_fallback(x):
    return plain(x, "too many") if x.is_cuda else torch_only(x)


def hides_its_errors(x):
    with contextlib.suppress(Exception):
        return unknown(x)
    return torch_only(x)


def hides_that_it_does_not_compile(x):
    with contextlib.suppress(Exception):
        return _kernel("plain", BLOCK=1024)(x)
    return torch_only(x)


def under_torch_compile(x):
    return torch.compile(_launch_plainly)(x.contiguous())


def _launch_plainly(x):
    y = torch.empty_like(x)
    _magnitude[(1,)](x, y, x.numel(), "plain", 256)
    return y


HAS_GPU = torch.cuda.is_available()


def asked_on_import(x):
    return python_and(x) if HAS_GPU else torch_only(x)


def returns_to_the_host(x):
    return plain(x).cpu()

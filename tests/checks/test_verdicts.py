"""What each kind of wrong answer is called, through the runner."""

import ctypes
import itertools
import math

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from kernelproof._emulated_gpu.gpu import TooLarge
from kernelproof.kernels import _torch
from support.checkpoints import BF16
from support.running import checks, messages, run_here, small_contract

sound = _torch.gemm_row


def after(change):
    return lambda *arguments: change(sound(*arguments))


def one_step_up(y):
    y.view(torch.int16).view(-1)[y.abs().argmax()] += 1
    return y


def raising(error):
    def kernel(*arguments):
        raise error

    return kernel


@pytest.mark.parametrize(
    ("kernel", "verdict", "check"),
    [
        (after(lambda y: y[:, :-1]), "fail", "shape"),
        (after(lambda y: y[None]), "fail", "shape"),
        (after(lambda y: y.float()), "fail", "dtype"),
        (after(lambda y: y.to(torch.complex128)), "fail", "dtype"),
        (after(lambda y: y.to("meta")), "fail", "device"),
        (after(lambda y: None), "fail", "type"),
        (after(lambda y: (y, y)), "fail", "type"),
        (after(lambda y: y * math.nan), "fail", "implementation.max_rrmse"),
        (after(lambda y: y * math.inf), "fail", "implementation.min_cosine"),
        (after(torch.zeros_like), "fail", "implementation.min_snr_db"),
        (after(one_step_up), "fail", "envelope"),
        (raising(NotImplementedError("no")), "fail", "refused"),
        (raising(RuntimeError("broken")), "error", "raised"),
        (raising(SystemExit(0)), "error", "raised"),
        (lambda x: x, "error", "raised"),
    ],
)
def test_a_wrong_answer(tmp_path, kernel, verdict, check):
    result = run_here(small_contract(tmp_path, "gemm_row"), kernel)
    assert result.verdict == verdict and check in checks(result)


def test_a_failure_outranks_an_error(tmp_path):
    def kernel(x, weight, scale):
        return sound(x, weight, scale) * 2 if x.any() else 1 / 0

    result = run_here(small_contract(tmp_path, "gemm_row"), kernel)
    assert result.count("error") == 1 and result.verdict == "fail"


def test_refusing_the_device_is_a_skip_only_if_nothing_else_ran(tmp_path):
    contract, refusal = small_contract(tmp_path, "gemm_row"), raising(ValueError("needs a GPU, not the CPU"))
    assert run_here(contract, refusal).verdict == "skipped"
    assert run_here(contract, lambda x, *rest: sound(x, *rest) if x.any() else refusal()).verdict == "fail"


def test_an_all_zero_reference_passes_zeros_alone(tmp_path):
    save_file({"w": np.zeros((256, 256), BF16)}, tmp_path / "zeros.safetensors")
    contract = small_contract(tmp_path, "gemm_row", "[implementation]\nexcuse_inside_envelope = false")
    passed = run_here(contract, sound, bank=str(tmp_path))
    assert passed.verdict == "pass" and "all zeros" in passed.cases[0].notes[0]
    first = run_here(contract, after(lambda y: y + 1e-30), bank=str(tmp_path)).cases[0]
    assert (first.verdict, first.implementation["rrmse"]) == ("fail", math.inf)


@pytest.mark.parametrize("limit", ["max_rrmse = 1e-9", "max_nmse = 0", "min_snr_db = 200", "rtol = 1e-9"])
def test_a_limit_binds_unless_the_envelope_may_excuse_it(tmp_path, limit):
    for excuse, verdict in (("false", "fail"), ("true", "pass")):
        keys = f"[implementation]\n{limit}\nexcuse_inside_envelope = {excuse}"
        result = run_here(
            small_contract(tmp_path, "kv_read", keys), lambda *a: _torch.kv_read(*a) * (1 + 2**-22)
        )
        assert result.verdict == verdict
        assert all(case.verdict == "pass" for case in result.cases if case.source == "probe")
        assert (verdict == "pass") == any("excused" in note for case in result.cases for note in case.notes)


def test_quantization_error_is_reported_apart_and_blamed_on_the_format(tmp_path):
    result = run_here(small_contract(tmp_path, "gemm_row", "[quantization]\nmax_rrmse = 0.001"), sound)
    assert checks(result) == {"quantization.max_rrmse"} and "not the kernel's" in messages(result)
    assert (
        result.worst("implementation")["rrmse"].value
        < 1e-3
        < 0.02
        < result.worst("quantization")["rrmse"].value
    )


def test_a_distance_in_codes_allows_that_much_and_never_an_unwritten_slot(tmp_path):
    assert run_here(small_contract(tmp_path, "kv_store"), _torch.kv_store_reciprocal).verdict == "fail"
    contract = small_contract(
        tmp_path, "kv_store", "[implementation]\nbyte_identical = false\nmax_code_distance = 1"
    )
    assert run_here(contract, _torch.kv_store_reciprocal).verdict == "pass"
    assert checks(run_here(contract, lambda *a: _torch.kv_store(*a[:5], a[5] * 1.3, a[6]))) >= {
        "code_distance"
    }

    def touches_a_free_slot(k, v, k_cache, *rest):
        _torch.kv_store(k, v, k_cache, *rest)
        k_cache.view(torch.uint8)[0, 0, 0, 0] ^= 1

    assert "as it was before the call" in messages(run_here(contract, touches_a_free_slot))


@pytest.mark.parametrize(
    ("refusal", "verdict"), [(ValueError("no e5m2"), "pass"), (ValueError("bad"), "fail"), (None, "fail")]
)
def test_e5m2_must_be_refused_by_name(tmp_path, refusal, verdict):
    def kernel(k, v, k_cache, *rest):
        if k_cache.dtype != torch.float8_e5m2:
            _torch.kv_store(k, v, k_cache, *rest)
        elif refusal:
            raise refusal

    assert run_here(small_contract(tmp_path, "kv_store"), kernel).verdict == verdict


def test_a_strided_view_may_be_refused(tmp_path):
    def kernel(*tensors):
        if not all(each.is_contiguous() for each in tensors):
            raise ValueError("contiguous only")
        return sound(*tensors)

    result = run_here(small_contract(tmp_path, "gemm_row"), kernel)
    assert result.verdict == "pass" and any(
        "strided views" in note for case in result.cases for note in case.notes
    )


def test_repeats_may_differ_only_if_the_contract_says_so(tmp_path):
    calls = itertools.count()

    def kernel(*arguments):
        return _torch.kv_read(*arguments) * (1 + next(calls) % 2 * 2**-23)

    assert checks(run_here(small_contract(tmp_path, "kv_read"), kernel)) == {"deterministic"}
    assert run_here(small_contract(tmp_path, "kv_read", "deterministic = false"), kernel).verdict == "pass"


def clearing_out(kernel):
    def clears(*arguments, out=None):
        result = kernel(*arguments)
        return result if out is None else out.zero_().copy_(kernel(*arguments))

    return clears


@pytest.mark.parametrize(("name", "operand"), [("mla_gate", "attention"), ("latent_tail_fp8", "shared")])
def test_out_is_an_input_only_if_the_contract_says_so(tmp_path, name, operand):
    kernel = getattr(_torch, name)
    assert run_here(small_contract(tmp_path, name), clearing_out(kernel)).verdict == "pass"
    contract = small_contract(tmp_path, name, f'out_may_be = "{operand}"')
    assert run_here(contract, kernel).verdict == "pass"
    result = run_here(contract, clearing_out(kernel))
    assert result.verdict == "fail" and f"with `{operand}` as `out`" in messages(result)


def test_a_tuple_of_one_is_not_a_tensor(tmp_path):
    assert checks(run_here(small_contract(tmp_path, "gemm_row"), after(lambda y: (y,)))) == {"type"}


@pytest.mark.parametrize(
    "allocate", [torch.empty_like, lambda y: torch.zeros(y.shape), lambda y: y.new_empty(5)]
)
def test_a_write_past_what_the_kernel_allocates_is_seen(tmp_path, allocate):
    def kernel(weight):
        codes, scale = _torch.prepack_row(weight)
        own = allocate(scale)
        ctypes.memset(own.data_ptr() + own.nbytes, 0, 4)  # within the allocator's rounding, so never a crash
        return codes, scale

    result = run_here(small_contract(tmp_path, "prepack_row"), kernel)
    assert checks(result) == {"memory"} and "that it allocated" in messages(result)


def test_a_kernel_may_resize_what_it_allocates_or_be_compiled(tmp_path):
    def resizing(*arguments):
        y = sound(*arguments)
        return y.new_empty(1).resize_(y.shape).copy_(y)

    def compiled(x, weight, scale):
        return torch.compile(lambda y: torch.empty_like(y).copy_(y), backend="eager")(sound(x, weight, scale))

    assert [run_here(small_contract(tmp_path, "gemm_row"), k).verdict for k in (resizing, compiled)] == [
        "pass"
    ] * 2


def test_probes_at_other_shapes_alone_are_no_evidence(tmp_path):
    def small_only(x, weight, scale):
        if len(x) > 1:
            raise TooLarge("too large")
        return sound(x, weight, scale)

    result = run_here(
        small_contract(tmp_path, "gemm_row", "probe_shapes = [{ m = 1, n = 1, k = 1 }]"), small_only
    )
    assert (result.count("pass"), result.verdict) == (2, "skipped")

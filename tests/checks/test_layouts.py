"""Views of operands: what may be refused, what must be answered, and what is not passed."""

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof.kernels import _torch
from support.running import checks, messages, run_here, small_contract

sound = _torch.gemm_row


def asserts_its_layout(x, weight, scale):
    assert x.is_contiguous() and weight.is_contiguous() and scale.is_contiguous()
    return sound(x, weight, scale)


def flattens(x, weight, scale):
    return sound(x.view(-1).view(x.shape), weight, scale)


def takes_a_row_stride(x, weight, scale):
    return sound(x.as_strided(x.shape, (x.stride(0), 1)), weight, scale.as_strided(scale.shape, (1,)))


def copies(*tensors):
    return sound(*(each.contiguous() for each in tensors))


def run(folder, kernel, keys="", parent="gemm_row"):
    return run_here(small_contract(folder, parent, keys), kernel, cases=1)


@pytest.mark.parametrize("kernel", [asserts_its_layout, flattens])
def test_any_exception_on_a_view_is_a_refusal(tmp_path, kernel):
    assert run(tmp_path, kernel).verdict == "pass"


def test_an_exception_on_a_view_may_come_after_one_cache_was_written(tmp_path):
    def kernel(k, v, k_cache, v_cache, *rest):
        _torch.kv_store(k, v, k_cache, v_cache.clone(), *rest)
        v_cache.view(-1)
        _torch.kv_store(k, v, k_cache, v_cache, *rest)

    assert run(tmp_path, kernel, parent="kv_store").verdict == "pass"


def test_damage_before_an_exception_on_a_view_is_still_a_failure(tmp_path):
    def kernel(x, weight, scale):
        if not weight.is_contiguous():
            scale.zero_()
        return asserts_its_layout(x, weight, scale)

    assert checks(run(tmp_path, kernel)) == {"memory"}


def test_a_wrong_result_on_a_view_fails_even_after_an_assert_on_another(tmp_path):
    def kernel(x, weight, scale):
        assert x.is_contiguous()
        return takes_a_row_stride(x, weight, scale)

    result = run(tmp_path, kernel)
    assert checks(result) == {"envelope"} and "(scale " in messages(result)


@pytest.mark.parametrize(
    ("kernel", "layouts", "found"),
    [
        (takes_a_row_stride, ["contiguous"], set()),
        (takes_a_row_stride, ["contiguous", "padded", "unaligned"], set()),
        (takes_a_row_stride, ["padded", "transposed"], {"envelope"}),
        (takes_a_row_stride, ["stepped"], {"envelope"}),
        (takes_a_row_stride, ["broadcast"], {"envelope"}),
        (asserts_its_layout, ["contiguous", "padded"], {"refused"}),
        (asserts_its_layout, ["broadcast"], {"refused"}),
        (copies, ["padded", "stepped", "transposed", "broadcast", "unaligned"], set()),
    ],
)
def test_the_layouts_that_a_contract_lists_are_required_and_no_other_is_passed(
    tmp_path, kernel, layouts, found
):
    result = run(tmp_path, kernel, f"layouts = {layouts}")
    assert (result.verdict, checks(result)) == ("fail" if found else "pass", found)
    assert any("views" in case.id for case in result.cases) == (layouts != ["contiguous"])


def test_an_unaligned_address_may_be_required(tmp_path):
    def kernel(x, weight, scale):
        assert x.data_ptr() % 16 == 0
        return sound(x, weight, scale)

    assert run(tmp_path, kernel).verdict == "pass"
    assert checks(run(tmp_path, kernel, 'layouts = ["unaligned"]')) == {"refused"}


@pytest.mark.parametrize(("message", "verdict"), [("no E5M2 here", "pass"), ("bad dtype", "error")])
def test_an_assert_may_refuse_e5m2_by_name(tmp_path, message, verdict):
    def kernel(k, v, k_cache, *rest):
        if k_cache.dtype == torch.float8_e5m2:
            raise AssertionError(message)
        _torch.kv_store(k, v, k_cache, *rest)

    assert run(tmp_path, kernel, parent="kv_store").verdict == verdict


@pytest.mark.parametrize("layouts", ["[]", '["dense"]', '"contiguous"'])
def test_a_bad_list_of_layouts_is_refused(tmp_path, layouts):
    with pytest.raises(InputError, match=r"layouts(\[0\])?: should"):
        run(tmp_path, sound, f"layouts = {layouts}")

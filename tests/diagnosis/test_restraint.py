"""No fault is named that the evidence does not single out."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from diagnosis.faults.norms import layer_norm
from diagnosis.reported_faults import randn

from kernelproof._model.result import CaseResult
from kernelproof._results.clues import likely_fault
from kernelproof._running.diagnosis import UNDIAGNOSED
from kernelproof.testing import assert_matches


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def said(kernel, reference, *example, **options):
    """The lines of a failure that name a fault, and all of its text."""
    with pytest.raises(AssertionError) as failure:
        assert_matches(kernel, reference, example, **options)
    text = str(failure.value)
    assert UNDIAGNOSED not in text
    return "\n".join(each for each in text.splitlines() if each.startswith(("likely fault", "matches"))), text


def test_a_mutant_that_changes_nothing_on_a_case_is_not_named():
    x = torch.randn(5, 20)
    x[0] = -torch.inf
    fault, _ = said(lambda x: x.softmax(-1), lambda x: x.softmax(-1).nan_to_num(0.0), x)
    assert fault.partition(" (this gives")[0].endswith("ignores its condition, and takes `x.softmax(-1)`")
    assert " or " not in fault


@triton.jit
def _column_sums(x, out, k):
    at = tl.arange(0, 32)
    row = tl.load(x + tl.program_id(0) * k + at, mask=at < k)
    tl.store(out + at, tl.load(out + at, mask=at < k) + row, mask=at < k)


def test_outputs_that_change_with_the_order_of_waves_are_a_race():
    def kernel(x):
        out = torch.zeros(x.shape[1], device=x.device)
        _column_sums[(len(x),)](x, out, x.shape[1])
        return out

    fault, _ = said(kernel, lambda x: x.sum(0), torch.randn(5, 20), device="gfx950")
    assert "looks like a race" in fault and "drops" not in fault


def test_outputs_that_change_between_calls_name_no_fault_of_the_values():
    def kernel(x):
        return x[:-1].sum(0) - x[0] * (torch.arange(20) == torch.randint(20, ()))

    fault, _ = said(kernel, lambda x: x.sum(0), torch.randn(5, 20))
    assert "looks like a race" in fault and "drops" not in fault


def test_an_output_that_is_never_written_is_no_race():
    def kernel(x):
        out = torch.empty_like(x)
        out[:, :16] = x[:, :16].exp()
        return out

    fault, _ = said(kernel, torch.exp, torch.randn(5, 20))
    assert "is not written" in fault and "race" not in fault


def test_a_fault_is_still_named_where_only_the_last_bits_change_between_calls():
    def kernel(x):
        return x[:-1][torch.randperm(len(x) - 1)].sum(0)

    fault, _ = said(kernel, lambda x: x.sum(0), torch.randn(9, 20))
    assert "last" in fault and "race" not in fault


@pytest.mark.parametrize(("mask", "words"), [(-1e4, "takes a finite number for"), (0.0, "takes 0 for")])
def test_the_value_of_a_mask_is_given_only_if_the_outputs_tell_it(mask, words):
    def attention(q, k, v, mask=-torch.inf):
        seen = torch.ones(len(q), len(k), dtype=torch.bool).tril()
        return ((q.float() @ k.float().T * 0.25).masked_fill(~seen, mask).softmax(-1) @ v.float()).to(q.dtype)

    fault, _ = said(lambda *x: attention(*x, mask), attention, *(randn(13, 16) for _ in "qkv"))
    assert words in fault and fault.count(" takes ") == 1


def test_a_wrong_epsilon_comes_before_a_factor_with_the_same_effect():
    def kernel(x, weight, bias):
        return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), 1e-6).to(x.dtype)

    fault, _ = said(kernel, layer_norm, randn(5, 100), randn(100), randn(100))
    assert fault.startswith("likely fault: `1e-05` has a wrong value: 1e-06")


def test_the_sizes_of_a_padding_are_listed_once():
    def kernel(x):
        return F.pad(x, (0, 128 - x.shape[1])).softmax(-1)[:, : x.shape[1]]

    fault, _ = said(kernel, lambda x: x.softmax(-1), torch.randn(5, 100))
    assert "pad it to a multiple of 32, 64 or 128, or to a power of two (" in fault


def test_two_faults_with_the_same_sizes_list_them_once():
    found = {f"`{step}` {words} {size}": 0 for step, words in ("ab", "cd") for size in (8, 16, 32)}
    case = CaseResult("", "fail", "probe", explanations=found, searched=True)
    assert likely_fault([case]).startswith("`a` b 8, 16 or 32; or `c` d the same (")


def test_a_probe_is_called_by_the_name_in_its_id():
    seen = {}

    def kernel(x, weight):
        return x * seen.setdefault(weight.data_ptr(), (weight, weight + 1))[1]

    _, text = said(kernel, lambda x, weight: x * (weight + 1), torch.randn(5, 20), torch.randn(20))
    assert "only these probes fail: repeats-and-reused-buffers" in text

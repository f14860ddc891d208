"""`assert_matches` passes sound kernels and fails faulty ones, with no tolerance given."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from matching.references import PAIRS, causal, llama_norm, randn

from kernelproof._running.runner import Runner
from kernelproof.testing import assert_matches

FAULTS = [(name, fault) for name, pair in PAIRS.items() for fault in pair.faults]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def failure(name, fault, **keywords):
    pair = PAIRS[name]
    with pytest.raises(AssertionError, match=r"^fail: ") as caught:
        assert_matches(partial(pair.kernel, fault), pair.reference, pair.example(), **keywords)
    return str(caught.value)


@pytest.mark.parametrize("name", PAIRS)
def test_a_sound_kernel_passes_and_the_arguments_stay_as_they_were(name):
    pair = PAIRS[name]
    args = pair.example()
    tensors = [each.view(-1).view(torch.uint8) for each in args if torch.is_tensor(each)]
    before = [each.clone() for each in tensors]
    assert_matches(partial(pair.kernel, None), pair.reference, args)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("name", PAIRS)
def test_a_reference_matches_itself_with_every_rounding_required(name):
    pair = PAIRS[name]
    assert_matches(pair.reference, pair.reference, pair.example(), strict=True)


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_a_fault_is_caught(name, fault):
    assert "repeat: add case=" in failure(name, fault)


def test_a_sound_kernel_passes_that_assert_close_fails():
    pair = PAIRS["mlp"]
    args = pair.example()
    with pytest.raises(AssertionError):
        torch.testing.assert_close(pair.kernel(None, *args), pair.reference(*args))
    assert_matches(partial(pair.kernel, None), pair.reference, args)


@pytest.mark.parametrize("fault", ["truncates", "no epsilon", "squares in fp16", "variance in bf16"])
def test_a_fault_is_caught_that_a_loose_tolerance_hides(fault):
    pair = PAIRS["norm"]
    args = pair.example()
    torch.testing.assert_close(pair.kernel(fault, *args), pair.reference(*args), rtol=1e-2, atol=1e-2)
    assert "envelope" in failure("norm", fault)


def test_strict_requires_the_roundings_that_a_kernel_may_otherwise_skip():
    assert "is not rounded" in failure("norm", None, strict=True)


def test_strict_requires_a_true_division():
    args = randn(64, 64, dtype=torch.float32), torch.tensor(0.3)
    assert_matches(lambda x, scale: x * (1 / scale), lambda x, scale: x / scale, args)
    with pytest.raises(AssertionError, match="multiplies by a reciprocal"):
        assert_matches(lambda x, scale: x * (1 / scale), lambda x, scale: x / scale, args, strict=True)


def test_a_cast_to_fp8_is_part_of_the_meaning():
    def reference(x):
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)

    with pytest.raises(AssertionError, match="outside the envelope"):
        assert_matches(lambda x: x.clamp(-448, 448), reference, (randn(4, 32),))


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("norm", "tail", "`h.pow(2).mean(-1, keepdim=True)` misses its last term"),
        ("norm", "no epsilon", "+ eps` leaves out `1e-05`"),
        ("norm", "fixed epsilon", "may ignore a float argument"),
        ("add and norm", "no write", "residual"),
        ("linear", "tail", "misses its last term"),
        ("linear", "sums in fp16", "less precise"),
        ("fp8 quantizer", "high floor", "look for a clamp"),
    ],
)
def test_a_failure_names_the_likely_fault(name, fault, words):
    lines = failure(name, fault).splitlines()
    assert any(
        words in line
        for line in lines
        if line.startswith(("matches: ", "likely fault: ", "wrong elements: ", "failed cases: "))
    )


def test_a_failure_shows_the_worst_element_and_repeats_with_its_case():
    text = failure("norm", "squares in fp16")
    case = text.split("add case='")[1].split("'")[0]
    worst = next(line for line in text.splitlines() if "worst: result[" in line)
    torch.manual_seed(0)
    again = failure("norm", "squares in fp16", case=case)
    assert "1 of 1 cases" in again and worst in again


def test_a_kernel_that_remembers_its_weights_fails():
    kept = {}

    def kernel(x, weight, eps):
        return llama_norm(x, kept.setdefault(weight.shape, weight.clone()), eps)

    with pytest.raises(AssertionError, match=r"^fail"):
        assert_matches(kernel, llama_norm, (randn(4, 32), randn(32), 1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_epsilon_that_is_built_in_shows_however_small_it_is(dtype):
    args = randn(1, 64, dtype=dtype), randn(64, dtype=dtype), 1e-8
    with pytest.raises(AssertionError, match="may ignore a float argument"):
        assert_matches(lambda x, weight, eps: llama_norm(x, weight, 1e-8), llama_norm, args)


def histogram(x):
    return torch.bincount((x * 10.1).clamp(0, 9).long().flatten(), minlength=10)


def test_probes_of_zeros_and_integers_alone_are_no_evidence():
    with pytest.raises(AssertionError, match="cannot be judged"):
        assert_matches(histogram, histogram, (randn(40, 320),))


@pytest.mark.parametrize(
    "unwatched",
    [
        lambda contract, cases: (deepcopy(contract), cases),
        lambda contract, cases: (contract, [replace(each, operands=None) for each in cases]),
    ],
    ids=["a copy of the contract, as another process has", "operands that are built anew"],
)
def test_a_run_whose_oracle_was_not_watched_is_no_evidence(unwatched, monkeypatch):
    """Only probes of zeros and integers can judge this reference, and the real run passes those."""
    run = Runner.run

    def run_unwatched(runner, contract, kernels, cases):
        contract, cases = unwatched(contract, cases)
        return run(runner, contract, kernels, cases=cases)

    monkeypatch.setattr(Runner, "run", run_unwatched)
    with pytest.raises(AssertionError, match=r"^No evidence.*the oracle was not seen"):
        assert_matches(histogram, histogram, (randn(40, 320),))


@pytest.mark.parametrize("name", ["sdpa", "written out attention"])
@pytest.mark.parametrize("factor", [1, 1.4426950408889634])
def test_attention_may_round_its_query_after_scaling_it(name, factor):
    def kernel(q, k, v):
        scale = factor * q.shape[-1] ** -0.5
        logits = (q.float() * scale).to(q.dtype).float() @ k.float().mT / factor
        return (logits.masked_fill(~causal(27, 27), -torch.inf).softmax(-1) @ v.float()).to(q.dtype)

    assert_matches(kernel, PAIRS[name].reference, PAIRS[name].example())


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("style", ["sdpa", "nan_to_num"])
def test_a_row_that_sees_no_key_must_give_what_the_reference_does(style, rank):
    def attention(q, k, v, mask, mend=lambda weights: weights):
        logits = (q.float() @ k.float().mT / 4).masked_fill(~mask, -torch.inf)
        return (mend(logits.softmax(-1)) @ v.float()).to(q.dtype)

    mended = partial(attention, mend=torch.nan_to_num)
    reference = torch.nn.functional.scaled_dot_product_attention if style == "sdpa" else mended
    args = *(randn(*[1] * (rank - 2), 7, 16) for _ in range(3)), torch.ones(7, 7).tril(-2).bool()
    assert_matches(mended, reference, args, case="probe-example-seed0")
    with pytest.raises(AssertionError, match="is nan"):
        assert_matches(attention, reference, args, case="probe-example-seed0")


@pytest.mark.parametrize(
    ("kernel", "reference", "numbers"),
    [
        (lambda x, limit: x.clamp(max=7.0), lambda x, limit: x.clamp(max=limit), [7.0]),
        (lambda x, a, b: (x * b, x * a), lambda x, a, b: (x * a, x * b), [1.0, 1.0]),
        (lambda x, offset: x * x, lambda x, offset: x * (x + offset), [0.0]),
    ],
)
def test_a_float_that_is_ignored_or_mixed_up_shows(kernel, reference, numbers):
    with pytest.raises(AssertionError, match=r"fail probe-[\w-]*other-numbers"):
        assert_matches(kernel, reference, (randn(4, 16), *numbers))


def test_the_logarithm_of_an_empty_sum_is_judged():
    args = randn(4, 16), torch.ones(4, 16).tril(-1).bool()

    def reference(x, mask):
        return x.float().masked_fill(~mask, -torch.inf).logsumexp(-1)

    assert_matches(reference, reference, args)
    with pytest.raises(AssertionError, match="should be -inf"):
        assert_matches(lambda *args: reference(*args).nan_to_num(neginf=0), reference, args)

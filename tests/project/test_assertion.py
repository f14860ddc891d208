"""`assert_contract`, in ordinary tests."""

import re
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from kernelproof.testing import assert_contract
from support.projects import make_project, run_pytest
from support.running import small_contract

check = partial(assert_contract, bank="synthetic", device=torch.device("cpu"), cases=1)


@pytest.fixture
def contract(tmp_path):
    return tmp_path / small_contract(tmp_path, "e4m3_decode")


def times(factor):
    return lambda codes: codes.float() * factor


def test_closures_of_one_function_are_told_apart_and_a_failure_can_be_repeated(contract):
    check(times(1), contract)
    with pytest.raises(AssertionError, match=r"byte_identical: .* should be") as error:
        check(times(2), contract)
    with pytest.raises(AssertionError, match="1 of 1 cases"):
        check(times(2), contract, case=re.search("case='(.*?)'", str(error.value))[1])


def test_behaviour_is_checked_too(contract):
    first = {}
    with pytest.raises(AssertionError, match="did not pass"):
        check(lambda codes: first.setdefault(codes.data_ptr(), codes.float()), contract)


def test_an_exception_fails(contract):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        check(lambda codes: 1 / 0, contract)


def test_it_never_passes_when_nothing_ran(contract):
    def kernel(codes):
        raise NotImplementedError("no kernel for the CPU")

    with pytest.raises(AssertionError, match=r"No evidence.*no kernel for the CPU"):
        check(kernel, contract)


def test_a_name_runs_in_its_own_process_on_the_bank_of_the_project(tmp_path, contract, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path))
    (tmp_path / "crash.py").write_text("import os\nf = lambda codes: os._exit(7)")
    with pytest.raises(AssertionError, match=r"(?s)exit status 7.*--bank synthetic"):
        assert_contract("crash.py:f", contract, case="bank-00-size19x33-seed0")


def test_bad_input_is_no_assertion():
    with pytest.raises(ValueError, match="did you mean gemm_row"):
        check(times(1), "gem_row")
    with pytest.raises(TypeError, match="callable"):
        check(None, "gemm_row")


TRITON_TEST = """
import os

import pytest
import torch
import triton
import triton.language as tl

from kernelproof.testing import assert_contract


@triton.jit
def load(pointer, row, k, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return tl.load(pointer + row * k + columns, columns < k, 0.0).to(tl.float32)


@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])
@triton.jit
def matmul(x, weight, scale, y, n, k, factor, BLOCK: tl.constexpr):
    i, j = tl.program_id(0), tl.program_id(1)
    products = load(x, i, k, BLOCK) * (load(weight, j, k, BLOCK) * tl.load(scale + j))
    tl.store(y + i * n + j, (factor * (products.sum(0) + tl.sum(products * 0, 0))).to(tl.bfloat16))


def gemm(factor):
    def kernel(x, weight, scale):
        y = x.new_empty(len(x), len(weight))
        operands = [each.contiguous() for each in (x, weight, scale)]
        matmul[y.shape](*operands, y, *weight.shape, factor, BLOCK=256)
        return y

    return kernel


def test_it():
    before = os.environ.get("TRITON_INTERPRET"), triton.JITFunction.run
    options = {"bank": "synthetic", "device": "cpu", "cases": 1}
    assert_contract(gemm(1.0), "small_gemm_row.toml", **options)
    with pytest.raises(AssertionError, match="outside the envelope"):
        assert_contract(gemm(1.01), "small_gemm_row.toml", case="bank-00-m2-n3-k203-seed0", **options)
    assert before == (os.environ.get("TRITON_INTERPRET"), triton.JITFunction.run)
"""


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize(("interpret", "words"), [("0", "1 passed"), ("1", "unset TRITON_INTERPRET")])
def test_a_triton_kernel_that_was_imported_first_is_emulated_and_never_interpreted(
    tmp_path, interpret, words
):
    small_contract(
        tmp_path, "gemm_row", "[quantization]\nmax_rrmse = 1.0\nmin_cosine = 0.1", "{ m = 2, n = 3, k = 203 }"
    )
    (tmp_path / "test_it.py").write_text(TRITON_TEST)
    done = run_pytest(cwd=tmp_path, TRITON_INTERPRET=interpret)
    assert done.returncode == int(interpret) and words in done.stdout, done.stdout

"""An operation whose body is plain torch serves as a contract, and has mutants."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from matching import operations

from kernelproof._errors import InputError
from kernelproof._schema.load import load_contract
from kernelproof.testing import assert_contract
from support.running import kernelproof

FILE = Path(operations.__file__)


@pytest.mark.parametrize(("name", "kernel"), [("add_and_norm", "fused"), ("router", "precise_router")])
def test_a_more_precise_kernel_holds_to_the_contract(name, kernel):
    assert_contract(getattr(operations, kernel), f"{FILE}:{name}", bank="synthetic", cases=2)


@pytest.mark.parametrize(
    ("name", "kernel", "probe"),
    [
        ("add_and_norm", "without_epsilon", "tiny-input"),
        ("masked_softmax", "with_a_finite_mask", "far-below-zero"),
        ("add_rows", "skipping_empty_rows", "empty-rows"),
    ],
)
def test_a_faulty_kernel_does_not(name, kernel, probe):
    with pytest.raises(AssertionError, match=probe):
        assert_contract(getattr(operations, kernel), f"{FILE}:{name}", bank="synthetic", cases=1)


@pytest.mark.parametrize(
    ("name", "mutant"),
    [("add_and_norm", "`residual += x` truncates instead of rounding"), ("add_rows", "is not written")],
)
def test_its_mutants_are_caught_and_named_after_its_expressions(tmp_path, name, mutant):
    run = kernelproof("mutate", f"{FILE}:{name}", "--bank", "synthetic", "--cases", "1", cwd=tmp_path)
    assert run.returncode == 0 and mutant in run.stdout, run.stdout


def test_it_is_an_oracle_on_numpy_arrays():
    x, w = np.eye(2, 6, dtype=ml_dtypes.bfloat16), np.arange(36).reshape(6, 6).astype(ml_dtypes.bfloat16)
    assert operations.router(x, w)[1].tolist() == [[5, 4, 3, 2]] * 2


@pytest.mark.parametrize(
    ("body", "words"),
    [("x.lgamma()", r"aten\.lgamma"), ("x.mul_(2)", "writes to `x`, which is not declared")],
)
def test_a_body_that_cannot_serve_is_named_before_any_case_runs(tmp_path, body, words):
    head = 'import kernelproof.formula as kp\n@kp.operation({"x": kp.activations("k")}, shapes=[{"k": 8}])'
    (tmp_path / "own.py").write_text(f"{head}\ndef own(x):\n    return {body}\n")
    with pytest.raises(InputError, match=words):
        load_contract(f"{tmp_path / 'own.py'}:own")

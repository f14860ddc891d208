"""A user's file of operations, and the contracts that name them."""

import os
import re

import pytest

from kernelproof._errors import InputError
from kernelproof._running.cases import plan, probe_arguments
from kernelproof._schema.load import load_contract, restore_contract
from support.running import kernelproof, run_here

HEAD = "import numpy as np\nfrom kernelproof import formula as kp\n"


def write(folder, body="kp.bf16(x * x)", operands='{"x": kp.activations("m", "k")}', keys=None, tail=""):
    path = folder / "ops.py"
    keys = 'shapes=[{"m": 3, "k": 8}]' if keys is None else keys
    before = path.stat().st_mtime_ns if path.exists() else 0
    path.write_text(f"{HEAD}@kp.operation({operands}, {keys})\ndef square(x):\n    return {body}\n{tail}")
    os.utime(path, ns=(before + 1, before + 1))
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"body": "x * x"}, "must be a tensor that ends in bf16"),
        ({"body": "kp.bf16(np.exp(x))"}, r"ops.py:5"),
        ({"body": "kp.bf16(x if x > 0 else -x)"}, r"ops.py:5: a formula cannot branch"),
        ({"body": "kp.bf16(kp.dot(x, x[:, 1:]))"}, r"not \[3, 8\] and \[3, 7\]"),
        ({"body": "kp.bf16(x[:, [0, 1]])"}, "only integers, forward slices"),
        ({"body": "kp.bf16(x[:, 9:])"}, "has no elements"),
        ({"body": "kp.bf16(kp.dequantize(x, x))"}, "declared as its scales"),
        ({"operands": '{"y": kp.activations("m", "k")}'}, r"takes \['x'\]"),
        ({"operands": '{"x": kp.activations("m", "k", dtype="int8")}'}, "not 'int8'"),
        ({"keys": ""}, "shapes: missing"),
        ({"keys": 'shape=[{"m": 1, "k": 1}]'}, "did you mean shapes"),
        ({"keys": 'shapes=[{"m": 1}]'}, r"shapes\[0\].k: missing"),
        ({"keys": 'shapes=[{"m": 1, "k": 3}], multiple_of={"k": 2}'}, "multiple of 2"),
        ({"keys": 'shapes=[{"m": 1, "k": 3}], largest=224'}, "no such setting"),
        ({"keys": 'shapes=[{"m": 1, "k": 3}], format="e4m3fnuz"'}, "no FP8 operand"),
        ({"tail": "square.__name__ = 'gemm_row'"}, "is a built-in operation"),
        ({"tail": "del square"}, "defines no operation"),
    ],
)
def test_a_mistake_is_named_before_any_case_runs(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        load_contract(f"{write(tmp_path, **change)}:square")


def test_a_contract_extends_a_listed_operation_and_imports_no_other_file(tmp_path):
    listed, contract = write(tmp_path), tmp_path / "strict.toml"
    contract.write_text('extends = "square"\n[implementation]\nmax_rrmse = 1e-3\n')
    loaded = load_contract(str(contract), [listed])
    assert (loaded.name, loaded.operation.name, loaded.shapes[0].label) == ("strict", "square", "m3-k8")
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    contract.write_text('extends = "other.py:square"\n')
    with pytest.raises(InputError, match="imports no code"):
        load_contract(str(contract))
    assert not (tmp_path / "ran").exists()


def test_the_hash_follows_the_formula_and_not_a_kernel_in_the_same_file(tmp_path):
    def digest(**change):
        return load_contract(str(write(tmp_path, **change))).digest

    assert digest() == digest(tail="def kernel(x): return x") != digest(body="kp.bf16(x + x)")


def test_a_stored_contract_needs_its_operation_named(tmp_path):
    own = load_contract(str(write(tmp_path)))
    assert restore_contract(own.stated, (), tmp_path / "case", own).digest == own.digest
    with pytest.raises(InputError, match="--operation"):
        restore_contract(own.stated, (), tmp_path / "case")


def test_a_probe_of_ones_own_replaces_operands_in_their_dtype(tmp_path):
    tail = "@square.probe\ndef all_largest(operands, rng, *, largest):\n    return {'x': largest}\n"
    contract = load_contract(str(write(tmp_path, tail=tail)))
    [case] = [each for each in plan(contract, 0, 0) if each.name == "all-largest"]
    x = probe_arguments(contract, case, 0)["x"]
    assert (x.dtype.name, x.shape, set(x.ravel().tolist())) == ("bfloat16", (3, 8), {448})


def test_a_formula_that_is_undefined_on_the_bank_passes_no_kernel(tmp_path):
    with pytest.raises(InputError, match="no kernel can be judged"):
        run_here(str(write(tmp_path, body="kp.bf16(kp.sqrt(-abs(x) - 1))")), lambda x: x.clone())


def test_a_probe_that_judges_nothing_is_skipped(tmp_path):
    tail = "@square.probe\ndef nothing(operands, rng):\n    return {'x': np.nan}\n"
    result = run_here(str(write(tmp_path, tail=tail)), lambda x: x * x)
    assert [case.id for case in result.cases if case.verdict != "pass"] == ["probe-nothing-m3-k8-seed0"]
    assert result.count("skipped") == 1


def test_a_hunted_case_replays_with_the_printed_command(tmp_path):
    write(tmp_path, tail="def kernel(x): return x * x.abs()")
    hunted = kernelproof("hunt", "ops.py:square", "--kernel", "ops.py:kernel", cwd=tmp_path)
    replay = re.search("repeat: kernelproof (.*)", hunted.stdout)[1].split()
    assert kernelproof(*replay, cwd=tmp_path).returncode == 1
    unnamed = kernelproof(*replay[:-2], cwd=tmp_path)
    assert (unnamed.returncode, "--operation" in unnamed.stderr) == (2, True)

"""A user's file of operations, and the contracts that name them."""

import os
import re
import sys
from dataclasses import replace

import pytest

from kernelproof._errors import InputError
from kernelproof._execution import user_kernels
from kernelproof._model.case import Case
from kernelproof._running.cases import build, plan, probe_arguments
from kernelproof._schema.load import load_contract, restore_contract
from kernelproof.fixtures._locate import open_bank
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
        ({"body": "kp.exp(x)"}, "must be a tensor that ends in bf16"),
        ({"body": "kp.bf16(np.exp(x))"}, r"ops.py:5"),
        ({"body": "kp.bf16(x if x > 0 else -x)"}, r"ops.py:5: a formula cannot branch"),
        ({"body": "kp.bf16(kp.dot(x, x[:, 1:]))"}, r"not \[3, 8\] and \[3, 7\]"),
        ({"body": "kp.bf16(x[:, [0, 1]])"}, "only integers, masks, forward slices"),
        ({"body": "kp.bf16(x[:, 9:])"}, "has no elements"),
        ({"body": "kp.bf16(kp.dequantize(x, x))"}, "declared as its scales"),
        ({"body": "kp.bf16(x + x[:, 1:])"}, r"`x \+ x\[:, 1:\]` cannot broadcast \[3, 8\] and \[3, 7\]$"),
        ({"body": "kp.bf16(x / kp.max(abs(x)))"}, r"`x / kp.max\(abs\(x\)\)`.* drops .*\[\.\.\., None\]"),
        (
            {"body": "kp.bf16(2 * x * kp.rsqrt(kp.sum(x * x) + 1))", "keys": 'shapes=[{"m": 8, "k": 8}]'},
            r"`kp.sum\(x \* x\)` drops .*\[\.\.\., None\]",
        ),
        ({"operands": '{"y": kp.activations("m", "k")}'}, r"takes \['x'\]"),
        ({"operands": '{"x": kp.activations("m", "k", dtype="int8")}'}, "not 'int8'"),
        ({"keys": ""}, "shapes: missing"),
        ({"keys": 'shape=[{"m": 1, "k": 1}]'}, "did you mean shapes"),
        ({"keys": 'shapes=[{"m": 1}]'}, r"shapes\[0\].k: missing"),
        ({"keys": 'shapes=[{"m": 1, "k": 3}], multiple_of={"k": 2}'}, "multiple of 2"),
        ({"keys": 'shapes=[{"m": 1, "k": 3}], largest=224'}, "no such setting"),
        ({"keys": 'shapes=[{"m": 1, "k": 3}], format="e4m3fnuz"'}, "no FP8 operand"),
        ({"tail": "del square"}, "defines no operation"),
    ],
)
def test_a_mistake_is_named_before_any_case_runs(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        load_contract(f"{write(tmp_path, **change)}:square")


@pytest.mark.parametrize(
    "body", ["x / kp.max(x)[None]", "x / kp.max(x.transpose(0, 1))", "kp.dot(x, x) - kp.sum(x)"]
)
def test_a_reduction_may_run_along_the_columns_of_a_square(tmp_path, body):
    assert load_contract(str(write(tmp_path, f"kp.bf16({body})", keys='shapes=[{"m": 8, "k": 8}]')))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_python_file_in_a_wide_encoding_is_refused_for_that(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = write(tmp_path)
    path.write_text(path.read_text(), encoding)
    with pytest.raises(InputError, match=f"ops.py.* {encoding[:6].upper()}.*save .* as UTF-8"):
        load_contract(str(path))
    for name in (f"{path}:square", "ops:square"):
        with pytest.raises(InputError, match=f"{encoding[:6].upper()}.*save .* as UTF-8"):
            user_kernels.load(name)


@pytest.mark.parametrize("entry", [0, 10_000])
def test_a_case_without_a_matrix_names_none_as_its_operand(entry):
    contract, bank = load_contract("quantize_token"), replace(open_bank("synthetic"), synthetic=False)
    origin = build(contract, Case("bank", contract.shapes[0], 0, entry=entry), bank).provenance
    assert origin.source == "native"
    assert re.fullmatch(r"activations for [\w.]+", origin.weights)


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


def test_each_file_gets_its_own_helper_of_a_shared_name(tmp_path):
    for folder, factor in ("a", 1), ("b", 4):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "shared_factor.py").write_text(f"FACTOR = {factor}")
        (tmp_path / folder / "op.py").write_text(
            "from kernelproof import formula as kp\nfrom shared_factor import FACTOR\n"
            "@kp.operation({'x': kp.activations(1, 'k')}, shapes=[{'k': 8}])\n"
            "def scaled(x):\n    return kp.bf16(x * FACTOR)\n"
        )
    assert [run_here(f"{tmp_path}/{each}/op.py", lambda x: x * 1).verdict for each in "ab"] == [
        "pass",
        "fail",
    ]


def test_a_stored_contract_needs_its_operation_named(tmp_path):
    own = load_contract(str(write(tmp_path)))
    assert restore_contract(own.stated, (), tmp_path / "case", own).digest == own.digest
    with pytest.raises(InputError, match="--operation"):
        restore_contract(own.stated, (), tmp_path / "case")


def test_a_probe_of_ones_own_replaces_operands_in_their_dtype(tmp_path):
    tail = "@square.probe\ndef all_largest(operands, rng, *, largest):\n    return {'x': largest}\n"
    contract = load_contract(str(write(tmp_path, tail=tail)))
    [case] = [each for each in plan(contract, 0, 0) if each.name == "all-largest" and not each.sweep]
    x = probe_arguments(contract, case, 0)["x"]
    assert (x.dtype.name, x.shape, set(x.ravel().tolist())) == ("bfloat16", (3, 8), {448})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("kp.bf16(kp.sqrt(x) + 1)", "`kp.sqrt(x)` takes the root of a negative number"),
        ("kp.bf16(kp.rsqrt(x * 0))", "`kp.rsqrt(x * 0)` divides by zero"),
        ("kp.bf16(kp.where(x > 0, kp.sqrt(x), 0) / (x * 0))", "/ (x * 0)` divides by zero"),
        ("kp.bf16(1 / (kp.exp(x) - kp.exp(x) + 1e-12))", "+ 1e-12)` may divide by zero"),
        ("kp.bf16(x * 1e30 * 1e30 + 1)", "`x * 1e30 * 1e30` may overflow"),
        ("kp.f16(x * 1e30)", "`kp.f16(x * 1e30)` may overflow"),
    ],
)
def test_a_formula_that_is_undefined_on_the_bank_passes_no_kernel(tmp_path, body, cause):
    with pytest.raises(InputError, match=f"{re.escape(cause)} on bank-00.*no kernel can be judged"):
        run_here(str(write(tmp_path, body=body)), lambda x: x.clone())


def test_a_probe_that_judges_nothing_is_skipped(tmp_path):
    tail = "@square.probe\ndef nothing(operands, rng):\n    return {'x': np.nan}\n"
    result = run_here(str(write(tmp_path, tail=tail)), lambda x: x * x)
    skipped = [case.id for case in result.cases if case.verdict != "pass"]
    assert skipped == ["probe-nothing-m3-k8-seed0", "probe-sweep-m-nothing-m513-k8-seed0"]
    assert [case.reason for case in result.cases if case.verdict == "skipped"] == 2 * [
        "no element can be judged: `x` is not finite"
    ]


def test_a_hunted_case_replays_with_the_printed_command(tmp_path):
    write(tmp_path, tail="def kernel(x): return x * x.abs()")
    hunted = kernelproof("hunt", "ops.py:square", "--kernel", "ops.py:kernel", cwd=tmp_path)
    replay = re.search("repeat: kernelproof (.*)", hunted.stdout)[1].split()
    assert kernelproof(*replay, cwd=tmp_path).returncode == 1
    unnamed = kernelproof(*replay[:-2], cwd=tmp_path)
    assert (unnamed.returncode, "--operation" in unnamed.stderr) == (2, True)

"""[tool.kernelproof]: what it selects, from any folder, and what is wrong with it."""

import re
import shlex
import shutil

import pytest

from kernelproof._errors import InputError
from kernelproof._execution.names import command_of
from kernelproof._model.result import CaseResult, Result
from kernelproof._running.selection import select
from kernelproof._schema.project import chosen_bank
from support.projects import CONTRACT, known_failure, make_project
from support.running import ROOT, kernelproof, read_strict_json

SMALL = "small_e4m3_decode"


def pairs(contracts=(), kernels=()):
    return {contract.name: its for contract, its in select(contracts, kernels).pairs}


def test_what_is_not_named_comes_from_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path, "sound", more='"ops.other:f" = ["e4m3_decode", "gemm_row"]'))
    ours, other = "ops/decode.py:sound", "ops.other:f"
    assert pairs() == {SMALL: [ours], "e4m3_decode": [other], "gemm_row": [other]}
    assert pairs([f"./{CONTRACT}"]) == {SMALL: [ours]}
    assert pairs(["gemm_row_fnuz"]) == {"gemm_row_fnuz": [other]}
    assert "torch" in pairs(["kv_store"])["kv_store"]
    assert pairs([], [f"{tmp_path}/{ours}"]) == {SMALL: [f"{tmp_path}/{ours}"]}
    assert pairs(["gemm_row"], ["torch"]) == {"gemm_row": ["torch"]}
    assert "kv_read" in pairs([], ["torch"])
    passed = [Result(name, ours, "", "", 0, cases=[CaseResult("one", "pass", "probe")]) for name in pairs()]
    assert "ops.other:f" in select([], []).left_unchecked(passed)


def test_paths_are_relative_to_the_file_and_can_be_selected_again(tmp_path, monkeypatch):
    root = make_project(
        tmp_path / "é project", "sound", more='"bin/run --table=t.bin ops fast" = ["kv_store"]'
    )
    (root / "bin").mkdir()
    (root / "bin" / "run").touch(0o755)
    (root / "t.bin").touch()
    monkeypatch.chdir(root / "bin")
    assert pairs() == {SMALL: ["../ops/decode.py:sound"], "kv_store": ["./run --table=../t.bin ops fast"]}
    assert command_of(pairs()["kv_store"][0])[0] == str(root / "bin" / "run")
    for contract, kernels in select([], []).pairs:
        assert pairs([contract.source], kernels) == {contract.name: kernels}


@pytest.mark.parametrize("bank", ["ops", "./absent", "absent.safetensors", "synthetic", "owner/model"])
def test_the_default_bank(tmp_path, monkeypatch, bank):
    (make_project(tmp_path) / "pyproject.toml").write_text(f'[tool.kernelproof]\nbank = "{bank}"')
    monkeypatch.chdir(tmp_path / "deep")
    assert chosen_bank(None) == (bank if bank in ("synthetic", "owner/model") else str(tmp_path / bank))
    assert chosen_bank("named") == "named"


def test_the_search_passes_other_pyprojects_and_stops_at_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path, "sound") / "deep")
    (tmp_path / "deep" / "pyproject.toml").write_text('[project]\ndependencies = ["kernelproof"]')
    assert list(pairs()) == [SMALL]
    (tmp_path / "deep" / ".git").mkdir()
    assert "gemm_row" in pairs()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_however_the_file_was_saved(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(make_project(tmp_path, "sound"))
    file = tmp_path / "pyproject.toml"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert list(pairs()) == [SMALL]


def test_its_own_operations(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "swiglu.py", make_project(tmp_path) / "ops")
    table = '[tool.kernelproof]\noperations = ["ops/swiglu.py"]\n'
    (tmp_path / "pyproject.toml").write_text(table)
    monkeypatch.chdir(tmp_path / "deep")
    assert [each.name for each in select([], []).contracts] == ["swiglu_fp8"]
    assert pairs([], ["k.py:swiglu_fp8"]) == {"swiglu_fp8": ["k.py:swiglu_fp8"]}
    kernels = 'kernels = { "ops/swiglu.py:kernel" = ["swiglu_fp8"], "k:f" = ["ops/swiglu.py:swiglu_fp8"] }'
    (tmp_path / "pyproject.toml").write_text(table + kernels)
    assert pairs(["swiglu_fp8"]) == {"swiglu_fp8": ["../ops/swiglu.py:kernel", "k:f"]}
    assert pairs() == pairs(["swiglu_fp8"])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('bnak = "synthetic"', "tool.kernelproof.bnak: unknown key; did you mean bank"),
        ("bank = 3", "tool.kernelproof.bank: should be a valid string"),
        ("bank = ", "not valid TOML"),
        ('operations = ["absent.py"]', "tool.kernelproof.operations: the file"),
        ('kernels = ["k.py:f"]', "tool.kernelproof.kernels: should be"),
        ('kernels = { "k.py:f" = [] }', 'kernels."k.py:f": should be a list of its contracts'),
        ('kernels = { "k.py:f" = "gemm_row" }', "should be a list of its contracts"),
        ('kernels = { "k.py:f" = ["gem_row"] }', "tool.kernelproof.kernels: no contract is named 'gem_row'"),
        ('kernels = { tritn = ["gemm_row"] }', "did you mean triton"),
        (known_failure("f").replace("reason", "reson"), "known_failures[0].reson: unknown key; did you mean"),
    ],
)
def test_a_fault_names_the_file_and_the_key(tmp_path, monkeypatch, table, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.kernelproof]\n{table}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as error:
        select([], [])
    assert str(error.value).startswith(str(tmp_path / "pyproject.toml")) and cause in str(error.value)


def test_check_and_list_from_a_subfolder_and_the_command_that_repeats(tmp_path):
    here = make_project(tmp_path, "doubled", more=f'"ops.decode:sound" = ["{CONTRACT}"]') / "deep" / "er"
    done = kernelproof("check", "--json", "out.json", cwd=here)
    results = read_strict_json(here / "out.json")["results"]
    assert done.returncode == 1 and [(each["verdict"], each["bank"]) for each in results] == [
        ("fail", "synthetic"),
        ("pass", "synthetic"),
    ]
    again = kernelproof(*shlex.split(re.search("repeat: kernelproof (.*)", done.stdout)[1]), cwd=here)
    assert again.returncode == 1 and "1 of 1 cases did not pass" in again.stdout
    assert "kernels: ../../ops/decode.py:doubled, ops.decode:sound" in kernelproof("list", cwd=here).stdout


@pytest.mark.parametrize(("checks", "status"), [("byte_identical", 0), ("memory", 1)])
def test_a_known_failure_covers_any_spelling_of_its_kernel_but_no_other_finding(tmp_path, checks, status):
    make_project(tmp_path, "doubled", more=known_failure("doubled", checks))
    done = kernelproof("check", "--kernel", "./decode.py:doubled", cwd=tmp_path / "ops")
    assert done.returncode == status and ("it doubles" in done.stdout) == (not status)


def test_mutate_tries_the_contracts_and_edits_the_python_kernels(tmp_path):
    make_project(tmp_path, "scaled", more=f'"bin/program" = ["{CONTRACT}"]')
    (tmp_path / "ops" / "decode.py").write_text("def scaled(codes):\n    return codes.float() * 4 / 4\n")
    done = kernelproof("mutate", "--json", "out.json", cwd=tmp_path / "deep")
    catalogue, edits = read_strict_json(tmp_path / "deep" / "out.json")["results"]
    assert catalogue["contract"] == SMALL and "Not edited: ../bin/program" in done.stdout
    assert edits["kernel"] == "../ops/decode.py:scaled" and "caught" in {
        each["fate"] for each in edits["edits"]
    }

"""A user's operation or contract wins over a built-in one of its name, which a later release may add."""

import pytest

from kernelproof._campaigns.fingerprints import contract_place
from kernelproof._errors import InputError
from kernelproof._execution.backends import in_this_process
from kernelproof._hunting import saved
from kernelproof._running.cases import plan
from kernelproof._running.options import Options
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from kernelproof._schema.known_failures import _names, failures_of
from kernelproof._schema.load import amend_contract, load_contract
from kernelproof._schema.project import current_project
from kernelproof.fixtures._locate import open_bank
from support.running import run_here

OPERATION = """
from kernelproof import formula as kp


@kp.operation({"x": kp.activations("m", "k")}, shapes=[{"m": 3, "k": 8}], sweep=False)
def attention(x):
    return kp.bf16(x * 3)
"""
KNOWN = """
[[tool.kernelproof.known_failures]]
kernel = "kernels.py:attention"
contracts = ["attention"]
cases = ["*"]
checks = ["envelope"]
reason = "it is wrong"
"""


def tripled(x):
    return x * 3


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "ours.py").write_text(OPERATION)
    (tmp_path / "kernels.py").write_text("def attention(x):\n    return x * 3\n")
    (tmp_path / "pyproject.toml").write_text(f'[tool.kernelproof]\noperations = ["ours.py"]\n{KNOWN}')
    monkeypatch.chdir(tmp_path)
    return current_project()


def only_contract(*arguments):
    (contract,) = select(*arguments).contracts
    return contract


@pytest.mark.parametrize(
    "keys", ['extends = "attention"', 'operation = "attention"\nshapes = [{ m = 2, k = 5 }]\nsweep = false']
)
def test_a_contract_file_means_the_projects_operation(project, tmp_path, keys):
    (tmp_path / "c.toml").write_text(keys)
    contract = only_contract(["c.toml"], [])
    assert run_here(amend_contract(contract, {"cases": 1}), tripled).verdict == "pass"


def test_so_do_its_name_and_a_kernel_of_that_name(project):
    named, implied = only_contract(["attention"], []), only_contract([], ["kernels.py:attention"])
    assert named.digest == implied.digest == load_contract("ours.py:attention").digest
    assert contract_place(named) == "attention"  # as stores have it


def test_built_in_contracts_and_kernels_keep_to_the_built_in_operation(project):
    assert load_contract("attention_window", project.operations).lineage[-1] == "attention"
    assert "attention" not in [contract.name for contract, _ in select([], ["torch"]).pairs]
    with Runner(Options("synthetic", device="cpu"), in_this_process({"torch": "torch"})) as runner:
        (result,) = runner.run(only_contract(["attention"], ["torch"]), ["torch"])
    assert (result.status, result.reason) == ("skipped", "it has no kernel for this contract")


def test_a_known_failure_names_the_projects_operation_alone(project):
    ((pattern,),) = (each.contracts for each in failures_of(project))
    assert _names(pattern, load_contract("attention", project.operations), project)
    assert _names(pattern, load_contract("ours.py:attention"), project)
    assert not _names(pattern, load_contract("attention_window"), project)


def test_a_saved_case_keeps_its_own_operation(project, tmp_path):
    def save(contract):
        prepared = PreparedCase.of(contract, plan(contract, 0, 0)[0], open_bank("synthetic"))
        (tmp_path / "case").write_bytes(saved.to_bytes(prepared, "kernel", []))
        return tmp_path / "case"

    ours = load_contract("ours.py:attention")
    assert saved.read(save(ours), None, project.operations).contract.digest == ours.digest
    assert saved.read(save(ours), "ours.py:attention").contract.digest == ours.digest
    with pytest.raises(InputError, match="--operation"):
        saved.read(save(ours))
    built_in = load_contract("attention")
    assert saved.read(save(built_in), None, project.operations).contract.digest == built_in.digest


def test_a_contract_file_wins_by_its_name_or_its_stem_and_a_program_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gemm_row").write_bytes(b"\x7fELF\xff")
    assert load_contract("gemm_row").lineage == ("gemm_row",)
    for name in ("attention", "attention.toml"):
        (tmp_path / name).write_text('extends = "e4m3_decode"')
    (tmp_path / "c.toml").write_text('extends = "attention"')
    assert load_contract("c.toml").lineage == load_contract("attention").lineage == ("e4m3_decode",)
    (tmp_path / "attention").unlink()
    (tmp_path / "kernels.py").write_text("attention = abs")
    table = '[tool.kernelproof.kernels]\n"kernels.py:attention" = ["attention.toml"]'
    (tmp_path / "pyproject.toml").write_text(table + KNOWN)
    ((pattern,),) = (each.contracts for each in failures_of(current_project()))
    assert _names(pattern, load_contract("attention.toml"), current_project())

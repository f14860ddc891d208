import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._hunting import saved
from kernelproof._running.cases import plan
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.selection import request_of
from kernelproof._schema.load import builtin_names, load_contract
from kernelproof.fixtures._locate import open_bank
from support import checkpoints
from support.campaigns import InProcess, results
from support.running import kernelproof, small_contract

EXPORT = ("export", "--store", "s.db", "--out", "case.safetensors")


def test_a_failure_replays_where_there_is_no_store_bank_or_contract(campaign, command, folder):
    (folder / "broken").touch()
    campaign("--bank", checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {}))
    failure = results(Path("s.db"))[0].cases[2]
    assert command(*EXPORT, "--case", failure.id)[0] == 0
    shutil.rmtree("llama")
    for name in ("s.db", "small_gemm_row.toml"):
        (folder / name).unlink()
    done = kernelproof("replay", "case.safetensors", "--kernel", "mine.py:gemm_row", cwd=folder)
    assert done.returncode == 1
    assert all(finding.message in done.stdout for finding in failure.findings)
    assert kernelproof("replay", "case.safetensors", "--kernel", "torch", cwd=folder).returncode == 0


def test_a_failure_that_the_first_release_stored_is_exported_though_its_contract_has_grown(command, folder):
    shutil.copy(Path(__file__).with_name("format-1.db"), folder / "s.db")
    (stored,) = results(Path("s.db"))
    assert stored.contract_hash != load_contract("e4m3_decode").digest
    assert command(*EXPORT)[0] == 0
    prepared, executor = saved.read(folder / "case.safetensors"), LocalExecutor(unsigned, "cpu")
    executor.load(request_of(prepared.contract))
    [(result, _)] = prepared.run(executor)
    assert (result.id, result.findings[0].figure) == (stored.cases[0].id, stored.cases[0].findings[0].figure)


def unsigned(codes):
    return codes.float().abs()


def test_what_cannot_be_exported_is_named(campaign, command, folder):
    campaign()
    with pytest.raises(InputError, match="no failing case"):
        command(*EXPORT)
    (folder / "broken").touch()
    campaign()
    with pytest.raises(InputError, match=r"did you mean mine\.py:gemm_row"):
        command(*EXPORT, "--kernel", "mine.py:gemm")
    with pytest.raises(InputError, match="overwrite a store"):
        command("export", "--store", "s.db", "--out", "s.db", "--force")
    with pytest.raises(InputError, match=r"bank .* is not the same"):
        command(*EXPORT, "--bank", checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {}))
    assert command(*EXPORT)[0] == 0
    with pytest.raises(InputError, match="--force"):
        command(*EXPORT)
    small_contract(folder, "gemm_row", "cases = 3")
    with pytest.raises(InputError, match="contract small_gemm_row is not the same"):
        command(*EXPORT, "--force")


@pytest.mark.parametrize(
    "name", {load_contract(name).operation.name: name for name in builtin_names()[::-1]}.values()
)
def test_a_saved_bank_case_or_refusal_is_judged_as_it_was(tmp_path, name):
    contract, bank = load_contract(name), open_bank("synthetic")
    executor = InProcess("torch")
    executor.load(request_of(contract))
    cases = sorted(plan(contract, 2, 0), key=lambda case: case.shape.complete().elements())
    for kind in ("bank", "refusal"):
        for case in [each for each in cases if each.kind == kind][:1]:
            before = PreparedCase.of(contract, case, bank)
            (tmp_path / "case").write_bytes(saved.to_bytes(before, "torch", []))
            after = saved.read(tmp_path / "case")
            # A saved case does not keep the sizes that the bank chose, which only describe it.
            then, now = (repr(replace(each.run(executor)[0][0], shape={})) for each in (before, after))
            assert now == then

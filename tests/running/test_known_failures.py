"""A known failure excuses what it describes, and nothing else."""

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_this_process
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from kernelproof.kernels import _torch

SMALL = 'extends = "e4m3_decode"\nshapes = [{ size = [19, 33] }]\n'
DOUBLE = """
from kernelproof import formula as kp

@kp.operation({"x": kp.activations("m", "k")}, shapes=[{"m": 2, "k": 8}])
def double(x):
    return kp.bf16(x * 2)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "c.toml").write_text(SMALL)
        (tmp_path / folder / "ops.py").write_text(DOUBLE)
    (tmp_path / "gemm_row.toml").write_text(SMALL)
    (tmp_path / "prepack.toml").write_text('extends = "prepack_row"\nshapes = [{ n = 9, k = 64 }]')
    monkeypatch.chdir(tmp_path)


def entry(contract="a/c.toml", checks='"*"', more="", kernel="a/k.py:f"):
    return (
        f'[[tool.kernelproof.known_failures]]\nkernel = "{kernel}"\ncontracts = ["{contract}"]\n'
        f'cases = ["*"]\nchecks = [{checks}]\nreason = "on record"\n{more}\n'
    )


def doubled(codes):
    return codes.float() * 2


def run(table, contract="a/c.toml", kernel=doubled, case=None):
    """Gives the status of the result, and the notices."""
    with open("pyproject.toml", "w") as file:
        file.write(f"[tool.kernelproof]\n{table}")
    [(loaded, names)] = select([contract], ["a/k.py:f"]).pairs
    with Runner(Options("synthetic", "cpu", 1, case=case), in_this_process({names[0]: kernel})) as runner:
        return runner.run(loaded, names)[0].status, runner.notices


@pytest.mark.parametrize(
    ("recorded", "checked", "status"),
    [
        ("a/c.toml", "./b/../a/c.toml", "known"),
        ("a/c.toml", "b/c.toml", "fail"),
        ("a/*.toml", "a/c.toml", "known"),
        ("a/*.toml", "b/c.toml", "fail"),
        ("c", "a/c.toml", "known"),
        ("*", "b/c.toml", "known"),
        ("e4m3_decode", "b/c.toml", "known"),
        ("gemm_row", "gemm_row.toml", "fail"),
    ],
)
def test_it_is_for_one_contract_and_not_for_its_namesake(recorded, checked, status):
    assert run(entry(recorded), checked, case="bank-00-size19x33-seed0")[0] == status


def test_a_short_name_means_the_contract_that_the_project_declares():
    table = 'kernels = { "a/k.py:f" = ["a/c.toml"] }\n' + entry("c")
    assert [run(table, each)[0] for each in ("a/c.toml", "b/c.toml")] == ["known", "fail"]
    with pytest.raises(InputError, match=r"known_failures\[0\].contracts: .*a/c.toml.*b/c.toml"):
        run(table.replace('"a/c.toml"', '"a/c.toml", "b/c.toml"'))


@pytest.mark.parametrize("recorded", ["a/ops.py:double", "a/ops.py", "double"])
def test_it_is_for_one_operation_and_not_for_its_namesake(recorded):
    table = 'operations = ["a/ops.py"]\n' + entry(recorded)
    sources = ("double", "a/ops.py:double", "b/ops.py:double")
    statuses = [run(table, each, lambda x: x * 3, "bank-00-m2-k8-seed0")[0] for each in sources]
    assert statuses == ["known", "known", "fail"]


def test_it_is_for_one_kernel_and_not_for_its_namesake():
    assert run(entry(kernel="b/k.py:f"))[0] == "fail"


@pytest.mark.parametrize(
    ("more", "status"),
    [
        ('versions = { torch = ["2.*"] }', "known"),
        ('versions = { torch = ["1.*"] }', "fail"),
        ('architectures = ["cpu"]', "known"),
        ('architectures = ["gfx942"]', "fail"),
        ('messages = ["* elements differ*", "RRMSE*"]', "known"),
        ('messages = ["wrote outside*"]', "fail"),
        ("max_rrmse = 1.5", "known"),
        ("max_rrmse = 0.5", "fail"),
    ],
)
def test_each_further_key_narrows_it(more, status):
    assert run(entry(more=more), case="bank-00-size19x33-seed0")[0] == status


def nan_in_zero_rows(weight):
    codes, scale = _torch.prepack_row(weight)
    codes.view(torch.uint8)[~weight.any(1)] = 0x7F
    return codes, scale


def and_a_wrong_code_beside_them(weight):
    codes, scale = nan_in_zero_rows(weight)
    if not weight.any(1).all():
        codes.view(torch.uint8).view(-1)[weight.abs().argmax()] -= 9
    return codes, scale


@pytest.mark.parametrize(
    ("kernel", "status"), [(nan_in_zero_rows, "known"), (and_a_wrong_code_beside_them, "fail")]
)
def test_every_wrong_element_must_have_a_symptom_on_record(kernel, status):
    table = entry("prepack.toml", more='symptoms = ["*: nan for zero"]')
    assert run(table, "prepack.toml", kernel)[0] == status


@pytest.mark.parametrize(("code", "status"), [(448, "known"), (416, "fail")])
def test_a_saturated_code_is_a_symptom_of_its_own(code, status):
    def kernel(weight):
        codes, scale = _torch.prepack_row(weight)
        return torch.where(codes.float() == 1, code, codes.float()).to(codes.dtype), scale

    table = entry("prepack.toml", more='symptoms = ["codes: largest for number"]')
    assert run(table, "prepack.toml", kernel)[0] == status


@pytest.mark.parametrize(("rows", "status"), [(1, "known"), (2, "fail")])
def test_more_wrong_elements_than_on_record_are_a_new_failure(rows, status):
    def kernel(codes):
        values = codes.float()
        values[:rows] = 1000
        return values

    assert run(entry(more="max_wrong = 0.06"), kernel=kernel)[0] == status


def test_a_fault_that_only_the_emulator_sees_is_neither_mended_nor_excused_elsewhere():
    table = entry(more="only_emulated = true")
    assert run(table, kernel=_torch.e4m3_decode) == ("pass", [])
    assert run(table, kernel=doubled)[0] == "fail"


def test_another_failure_on_a_view_is_not_hidden_behind_a_known_one():
    def kernel(codes):
        return doubled(codes) if codes.is_contiguous() else codes.float() * torch.nan

    table = entry(more='symptoms = ["*: number for number"]')
    assert [run(table, kernel=each)[0] for each in (doubled, kernel)] == ["known", "fail"]


def test_two_entries_may_share_a_case_and_only_the_mended_one_is_told():
    def kernel(codes):
        return doubled(codes).double()[:1]

    table = entry(checks='"dtype"') + entry(checks='"shape"')
    assert run(table, kernel=kernel) == ("known", [])
    status, (notice,) = run(table, kernel=lambda codes: codes.double())
    assert status == "known" and "now passes" in notice

import runpy
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._hunting import saved
from kernelproof._hunting.candidates import HuntCase
from kernelproof._model.case import Case
from kernelproof._running.cases import numerics_of
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch

FORMAT_1 = Path(__file__).with_name("format-1.safetensors")


def verdict(prepared, kernel):
    executor = LocalExecutor(kernel, "cpu")
    executor.load(request_of(prepared.contract))
    return prepared.run(executor)[0][0].verdict


def test_a_format_1_file_replays():
    prepared = saved.read(FORMAT_1)
    assert verdict(prepared, _torch.gemm_row) == "pass"
    assert verdict(prepared, lambda x, weight, scale: _torch.gemm_row(x * 0, weight, scale)) == "fail"


def test_a_format_1_file_of_a_users_operation_replays():
    example = Path(__file__).parents[2] / "examples" / "swiglu.py"
    prepared = saved.read(FORMAT_1.with_name("format-1-own-operation.safetensors"), operations=[example])
    kernels = runpy.run_path(str(example))
    assert verdict(prepared, kernels["kernel"]) == "pass"
    assert verdict(prepared, lambda x, gate, up, scale: kernels["kernel"](x, up, gate, scale)) == "fail"


def contents(arguments):
    return [
        (name, value) if isinstance(value, float) else (name, value.dtype, value.shape, value.tobytes())
        for name, value in (arguments or {}).items()
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("kv_read", "state"), ("kv_store", "views"), ("gemm_row_fnuz", "probe"), ("e4m3_encode", "probe")],
)
def test_a_case_comes_back_as_it_was(tmp_path, name, kind):
    contract = load_contract(name)
    case = Case(kind, contract.shapes[0].complete(), 3, contract.operation.probes[1].name * (kind == "probe"))
    before = PreparedCase.of(contract, HuntCase(case).as_case(contract), None)
    (tmp_path / "case").write_bytes(saved.to_bytes(before, "torch", []))
    after = saved.read(tmp_path / "case")
    assert (after.case, after.contract.name, after.contract.digest) == (case, name, contract.digest)
    assert numerics_of(after.contract, case) == numerics_of(contract, case)
    assert contents(after.job.arguments) == contents(before.job.arguments)
    assert contents(after.job.other_contents) == contents(before.job.other_contents)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: b"", "damaged"),
        (lambda raw: raw[:-1], "damaged"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum"),
        (lambda raw: raw.replace(b'exact\\": true', b'exact\\":false'), "checksum"),
        (lambda raw: raw.replace(b'{\\"format\\": 1', b'{\\"format\\": 2'), "newer kernelproof"),
        (lambda raw: raw.replace(b"kernelproof.case", b"something.others"), "not a case"),
    ],
)
def test_a_damaged_or_newer_file_is_bad_input(tmp_path, damage, words):
    (tmp_path / "case").write_bytes(damage(FORMAT_1.read_bytes()))
    with pytest.raises(InputError, match=words):
        saved.read(tmp_path / "case")


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="not a file"):
        saved.read(tmp_path)

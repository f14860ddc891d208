import pytest
from hypothesis import HealthCheck, given, settings

from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._hunting.candidates import candidates
from kernelproof._hunting.shapes import is_open, listed
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from kernelproof.operations import OPERATIONS

FEW = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def written(folder, text):
    (folder / "c.toml").write_text(text)
    return load_contract(str(folder / "c.toml"))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_candidate_is_fair_to_a_sound_kernel(operation, tmp_path):
    contract = load_contract(operation)
    if operation in ("kda_input", "latent_tail_bf16", "latent_tail_fp8", "mla_gate"):
        contract = written(tmp_path, f'extends = "{operation}"\nshapes = [{{ m = 2, n = 37, k = 192 }}]')
    executor, shapes = LocalExecutor(getattr(_torch, operation), "cpu"), set()
    executor.load(request_of(contract))

    @FEW
    @given(candidates(contract, contract.shapes[:1]).filter(lambda each: each.case.kind != "state"))
    def holds(candidate):
        shapes.add(candidate.case.shape.label)
        [(result, _)] = PreparedCase.of(contract, candidate.as_case(contract), None).run(executor)
        assert (result.verdict, result.findings) == ("pass", [])

    holds()
    assert len(shapes) > 5 if is_open(contract) else len(shapes) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('extends = "gemm_row"\nformat = "e4m3fnuz"', True),
        ('extends = "gemm_row"\nprobe_shapes = []', False),
        ('extends = "gemm_row"\nshapes = [{ m = 1 }]\nprobe_shapes = [{ m = 2 }]', False),
        ('extends = "mla_gate"', False),
    ],
)
def test_which_contracts_leave_shapes_open(tmp_path, text, expected):
    assert is_open(written(tmp_path, text)) is expected


def test_shapes_keep_to_the_contracts_dtypes_and_ranges(tmp_path):
    contract = written(
        tmp_path,
        'operation = "e4m3_encode"\nshapes = [{ size = [8, 90], dtype = "f16" }]\n'
        'probe_shapes = [{ size = [40, 40], dtype = "f16" }]\n[implementation]\nbyte_identical = true',
    )

    @FEW
    @given(candidates(contract, listed(contract)))
    def holds(candidate):
        shape = candidate.case.shape
        assert (shape.dtype, len(shape.size)) == ("f16", 2)
        assert 8 <= min(shape.size) <= max(shape.size) <= 90

    holds()

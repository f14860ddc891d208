import hashlib
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kernelproof._execution.backends import in_this_process
from kernelproof._model.case import Case
from kernelproof._running.cases import build, find, plan
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._schema.load import builtin_names, load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from kernelproof.operations import OPERATIONS
from kernelproof.operations._operation import Operands
from support.running import small_contract

DIGEST = """
import hashlib, sys, numpy as np
from kernelproof._running.cases import build, plan
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
digest, bank = hashlib.sha256(), open_bank("synthetic")
for contract in map(load_contract, sys.argv[1:]):
    for case in plan(contract, 2, 7):
        for value in build(contract, case, bank).arguments.values():
            digest.update(np.asarray(value).tobytes())
print(digest.hexdigest())
"""


@pytest.mark.parametrize("name", builtin_names())
def test_an_id_finds_its_case(name):
    contract = load_contract(name)
    cases = plan(contract, 30, 5, large=True)
    assert sum(case.kind == "bank" and not case.stand_in for case in cases) == 30
    assert all(find(contract, case.id) == case for case in cases)


def test_other_processes_rebuild_the_same_operands(tmp_path):
    command = [sys.executable, "-c", DIGEST, *(small_contract(tmp_path, name) for name in OPERATIONS)]
    first, second = (subprocess.check_output(command) for _ in range(2))
    assert first == second and first.strip().decode() != hashlib.sha256().hexdigest()


def test_another_seed_gives_other_operands(tmp_path):
    contract, bank = load_contract(small_contract(tmp_path, "gemm_row")), open_bank("synthetic")
    for cases in zip(plan(contract, 2, 0), plan(contract, 2, 1), strict=True):
        first, second = (build(contract, case, bank).arguments["weight"].view(np.uint8) for case in cases)
        assert not np.array_equal(first, second)


def test_kernels_share_the_oracle_but_not_their_operands(tmp_path):
    contract, expected = load_contract(small_contract(tmp_path, "gemm_row")), []
    expect = contract.operation.expect
    counting = replace(contract.operation, expect=lambda *a: expected.append(1) or expect(*a))
    kernels = {
        "vandal": lambda x, weight, scale: _torch.gemm_row(x.zero_(), weight, scale),
        "sound": _torch.gemm_row,
    }
    with Runner(Options("synthetic", "cpu", 2), in_this_process(kernels)) as runner:
        vandal, sound = runner.run(replace(contract, operation=counting), list(kernels))
    assert (vandal.verdict, sound.verdict, len(expected)) == ("fail", "pass", len(sound.cases))


def test_a_case_may_bring_its_own_operands_with_their_strides():
    contract, seen = load_contract("gemm_row"), []
    probe = next(case for case in plan(contract, 0, 0) if case.kind == "probe")
    arguments = build(contract, probe, None).arguments
    arguments["x"] = np.asfortranarray(arguments["x"])
    cases = [
        Case("call", probe.shape, 0, name, operands=lambda: Operands(arguments, keeps_strides=True))
        for name in "ab"
    ]
    kernels = {
        "right": lambda x, *rest: seen.append(x.stride()) or _torch.gemm_row(x, *rest),
        "wrong": lambda *operands: -_torch.gemm_row(*operands),
    }
    with Runner(Options("synthetic", "cpu", case="call-b"), in_this_process(kernels)) as runner:
        right, wrong = runner.run(contract, list(kernels), cases=cases)
    assert [(case.id, case.source, case.verdict) for case in right.cases] == [("call-b", "call", "pass")]
    assert wrong.verdict == "fail" and seen == [(1, probe.shape.m)]

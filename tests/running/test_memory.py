import math
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelproof._errors import InputError
from kernelproof._running.cases import plan
from kernelproof._running.memory import available, check_fits, needed
from kernelproof._running.prepared import PreparedCase
from kernelproof._schema.load import builtin_names, load_contract
from kernelproof.fixtures._locate import open_bank
from support.checkpoints import BF16
from support.running import kernelproof, small_contract

# Its operands are within the limits on elements and terms, and its logits take terabytes.
PREFILL = (
    "{ lengths = [262144], queries = [262144], heads = 4, kv_heads = 4, head_size = 8, "
    'block_size = 16, dtype = "bf16" }'
)


def first_case(tmp_path, parent, shape):
    contract = load_contract(small_contract(tmp_path, parent, shapes=shape))
    return contract, plan(contract, 1, 0)[0]


def traced_peak(function, *arguments):
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def peak_of(contract, case, bank):
    return traced_peak(lambda: PreparedCase.of(contract, case, bank).standard)


def test_a_case_that_cannot_fit_is_refused_by_name(tmp_path):
    contract, case = first_case(tmp_path, "kv_read", PREFILL)
    with pytest.raises(InputError, match=rf"small_kv_read: the case {case.id} needs about [\d,]+ GiB"):
        check_fits(contract, case, None, ["cpu"])


def test_each_kernel_counts_and_one_on_a_gpu_for_less(tmp_path):
    contract, case = first_case(tmp_path, "gemm_row", "{ m = 1, n = 4096, k = 4096 }")
    needs = [needed(contract, case, None, devices) for devices in ([], ["cuda:0"], ["cpu"], ["cpu", "cpu"])]
    assert needs == sorted(set(needs))


def test_sides_that_are_left_to_the_bank_are_counted(tmp_path):
    save_file({"w": np.ones((30_000, 8), BF16)}, tmp_path / "w.safetensors")
    contract, case = first_case(tmp_path, "gemm_row", "{ m = 1000000 }")
    assert needed(contract, case, open_bank(str(tmp_path)), []) > 2 * 30_000 * 1_000_000


@pytest.mark.parametrize(
    ("parent", "shape"),
    [
        ("gemm_row", "{ m = 1024, n = 1024, k = 8 }"),
        ("gemm_w8a8", "{ m = 1024, n = 1024, k = 8 }"),
        ("quantize_token", "{ m = 1024, k = 1024 }"),
        ("e4m3_encode", '{ size = [1024, 1024], dtype = "f32" }'),
    ],
)
def test_the_estimate_covers_the_operands_and_the_oracle(tmp_path, parent, shape):
    (contract, case), bank = first_case(tmp_path, parent, shape), open_bank("synthetic")
    peak = peak_of(contract, case, bank)
    assert peak < needed(contract, case, bank, []) < 3 * peak


def test_a_formula_is_estimated_by_its_steps_whatever_its_dimensions_are_called(tmp_path):
    (tmp_path / "outer.py").write_text(
        "from kernelproof import formula as kp\n"
        '@kp.operation({"a": kp.activations("rows"), "b": kp.activations("columns")}, '
        'shapes=[{"rows": 1024, "columns": 1024}])\n'
        "def distances(a, b):\n"
        "    return kp.bf16(kp.sum(abs(a[:, None] - b[None, :])) + kp.max(a * b))\n"
    )
    contract, bank = load_contract(str(tmp_path / "outer.py")), open_bank("synthetic")
    case = plan(contract, 1, 0)[0]
    peak = peak_of(contract, case, bank)
    assert 50e6 < peak < needed(contract, case, bank, []) < 3 * peak


def test_a_tape_that_works_row_by_row_takes_little_beside_its_operands(tmp_path):
    for parent, shape in (
        ("prepack_row", "{ n = 4096, k = 1024 }"),
        ("gemm_row", "{ m = 1, n = 4096, k = 1024 }"),
    ):
        contract, case = first_case(tmp_path, parent, shape)
        prepared = PreparedCase.of(contract, case, open_bank("synthetic"))
        assert (
            traced_peak(contract.operation.expect, prepared.operands.arguments, contract.numerics)
            < 4 * 4096 * 1024
        )


def test_every_built_in_case_is_allowed_in_4_gib():
    for contract in map(load_contract, builtin_names()):
        assert max(needed(contract, case, None, ["cpu"]) for case in plan(contract, None, 0)) < 4 << 30


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, math.inf),
        ({"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   9 kB\n"}, 9216),
        (
            {
                "proc/meminfo": "MemAvailable:   9 kB\n",
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": "5000\n",
                "sys/fs/cgroup/job/memory.stat": "anon_thp 7\nanon 1000\nfile 3000\n",
            },
            4000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
                "sys/fs/cgroup/memory/memory.stat": "rss 1\ntotal_rss 2000\n",
            },
            3000,
        ),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, files, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available(tmp_path) == free


@pytest.mark.parametrize("command", [["check"], ["campaign", "nightly", "--store", "runs.db", "--contract"]])
def test_a_command_refuses_the_case_before_building_it(tmp_path, command):
    contract = small_contract(tmp_path, "kv_read", shapes=PREFILL)
    done = kernelproof(*command, contract, "--kernel", "torch", "--bank", "synthetic", cwd=tmp_path)
    assert done.returncode == 2 and "the case bank-" in done.stderr and "needs about" in done.stderr

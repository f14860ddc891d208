"""Users' operations with indices, masks, writes in place and attention."""

from pathlib import Path

import numpy as np
import pytest
import torch

from kernelproof import formula as kp
from kernelproof._errors import InputError
from kernelproof._mutation import catalogue
from kernelproof._running.cases import build, plan
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.oracles._formats import BF16
from support.running import messages, run_here

INDEXED = Path(__file__).with_name("indexed.py")
X = kp.activations("m", "k", dtype="f32")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("embedding", "`table[ids]` holds its indices in 8 bits"),
        ("cache_copy", "`slots` takes -1 for 0"),
        ("cache_write", "`cache[divmod(slot, 4)]` is added to, and not replaced"),
        ("add_norm", "`residual[...]` is not written"),
        ("masked_attention", "`mask` is ignored"),
        ("rescaled_window_attention", "`kp.bf16(k / 1.3)` truncates instead of rounding"),
    ],
)
def test_every_derived_fault_is_caught_and_no_sound_kernel_is_failed(name, fault):
    contract = load_contract(f"{INDEXED}:{name}")
    report = catalogue.mutate(contract, open_bank("synthetic"), Options(device="cpu", cases=1))
    assert [(each.name, each.outcome, each.message) for each in report.problems] == []
    assert fault in [each.name for each in report.mutants]
    assert f"{name}_kernel" in [each.name for each in report.sound]


def test_indices_are_valid_in_every_case_and_reach_both_ends():
    contract, bank, seen = load_contract(f"{INDEXED}:cache_copy"), open_bank("synthetic"), set()
    for case in plan(contract, 2, 0):
        slots = build(contract, case, bank).arguments["slots"]
        real = slots[slots >= 0].tolist()
        assert slots.dtype == np.int64 and len(set(real)) == len(real)
        assert slots.min() >= -1 and slots.max() < 280
        seen.update(slots.tolist())
    assert {-1, 0, 279} <= seen


def test_a_wrong_copy_fails_on_the_bank_and_is_named():
    def kernel(x, cache, slots):
        real = slots >= 0
        cache[slots[real] // 4, slots[real] % 4] += x[real]

    result = run_here(f"{INDEXED}:cache_copy", kernel)
    assert [case.verdict for case in result.cases if case.id.startswith("bank")] == ["fail", "fail"]
    assert result.diagnosis.endswith("is added to, and not replaced")


def test_both_a_result_and_the_operand_beside_it_are_judged():
    def kernel(x, residual, weight):
        return torch.nn.functional.rms_norm(
            (x + residual).float(), weight.shape, weight.float(), 1e-6
        ).bfloat16()

    assert "worst: residual[" in messages(run_here(f"{INDEXED}:add_norm", kernel, cases=1))


def test_calling_an_operation_gives_what_it_writes_and_leaves_its_operands():
    @kp.operation({"x": X, "rows": kp.indices("n", below="m", distinct=True)}, in_place=["x"])
    def double(x, rows):
        x[rows] = kp.f32(2 * x[rows])

    x = np.float32([[1], [2], [3]])
    assert double(x, np.int32([2, 0])).tolist() == [[2], [2], [6]] and x.tolist() == [[1], [2], [3]]
    with pytest.raises(InputError, match=r"`x\[rows\]` is written twice .* distinct"):
        double(x, np.int32([1, 1]))
    with pytest.raises(InputError, match=r"`x\[rows\]` has a negative index"):
        double(x, np.int32([1, -1]))


def test_a_write_must_be_declared():
    @kp.operation({"x": X})
    def negate(x):
        x[...] = kp.f32(-x)

    with pytest.raises(TypeError, match=r"declare it with in_place=\['x'\]"):
        negate(np.float32([[1]]))
    with pytest.raises(ValueError, match="in_place: 'y' is no operand"):
        kp.operation({"x": X}, in_place=["y"])(lambda x: x)


def test_a_shape_must_have_room_for_distinct_indices(tmp_path):
    path = tmp_path / "small.py"
    path.write_text(INDEXED.read_text().replace('"blocks": 70', '"blocks": 5'))
    with pytest.raises(InputError, match="slots cannot hold 21 distinct indices below 20"):
        load_contract(f"{path}:cache_copy")


def test_attention_is_exact_for_a_window_a_mask_and_values_of_their_own_size():
    operands = {name: kp.activations("n", 1, size) for name, size in (("q", 1), ("k", 1), ("v", 2))}

    @kp.operation(operands | {"mask": kp.mask("n", "n")})
    def means(q, k, v, mask):
        window = np.arange(3) - 1, np.arange(3) + 1
        return kp.attention(q, k, v, 1, window), kp.attention(q, k, v, 1, mask, dtype="f32")

    zeros, v = np.zeros((3, 1, 1), BF16), np.array([[[1, 8]], [[2, 16]], [[4, 0]]], BF16)
    windowed, masked = means(zeros, zeros, v, ~np.eye(3, dtype=bool))
    assert (windowed.dtype, windowed[:, 0].tolist()) == (BF16, [[1, 8], [1.5, 12], [3, 8]])
    assert (masked.dtype, masked[:, 0].tolist()) == (np.float32, [[3, 8], [2.5, 4], [1.5, 12]])

"""The contracts that pin one of AITER's binaries or tiles, and the record of those that are judged."""

import re

import pytest
import torch

from kernelproof._cli import choices as listing
from kernelproof._emulated_gpu import emulating
from kernelproof._errors import InputError
from kernelproof._execution.backends import in_processes
from kernelproof._running.cases import plan
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import request_of, select
from kernelproof._schema.choices import every_choice
from kernelproof._schema.judged_binaries import read_judged
from kernelproof._schema.load import load_contract
from kernelproof.kernels._registry import BUILTINS

pytestmark = pytest.mark.usefixtures("aiter")
ROUTER = "moe_routing_softmax@gfx942-topksoftmax_4x128x8"


def test_a_pattern_gives_each_choice_with_its_own_kernel():
    pairs = select(["moe_routing_softmax@*4x128*", "@gfx942-topksoftmax_4x128x8"], []).pairs
    assert [(contract.name, kernels) for contract, kernels in pairs] == [
        (ROUTER.replace("x8", "x6"), ["aiter-asm"]),
        (ROUTER, ["aiter-asm"]),
    ]
    assert {kernel for _, its in select(["mla_decode*@gfx950-*"], ["aiter-asm"]).pairs for kernel in its} == {
        "aiter-asm"
    }


def test_a_file_may_extend_a_choice_but_no_pattern(tmp_path):
    (path := tmp_path / "mine.toml").write_text(f'extends = "{ROUTER}"')
    assert load_contract(str(path)).stated["choice"] == ROUTER.partition("@")[2]
    path.write_text('extends = "moe_routing_softmax@*"')
    with pytest.raises(InputError, match="is a pattern"):
        load_contract(str(path))
    with pytest.raises(InputError, match="has no choice gemm_row@gfx950-none"):
        select(["gemm_row@gfx950-none"], [])
    with pytest.raises(InputError, match="pins a binary or tile of AITER's, so math:sqrt cannot"):
        select([ROUTER], ["math:sqrt"])


def _batch(*values):
    return [torch.tensor(each).int() for each in values]


_ONES = torch.ones(1, 16, 576).bfloat16()
_CACHE = torch.ones(1, 16, 1, 128).to(torch.float8_e4m3fn)
_SIXTEEN_HEADS = _ONES[..., :128].contiguous()


@pytest.mark.usefixtures("disassembler")
@pytest.mark.parametrize(
    ("contract", "operands"),
    [
        (ROUTER, [torch.ones(1, 256), 8]),
        (
            "kv_read_aiter_asm@gfx950-pa_bf16_pertokenFp8_gqa8_2tg_4w",
            [_SIXTEEN_HEADS, _CACHE, _CACHE, *_batch([[0]], [1], [0, 1]), 1.0, 1.0, 1.0],
        ),
        (
            "attention_prefill@gfx950-fwd_hd128_bf16_causal_group",
            [*[_SIXTEEN_HEADS] * 3, *_batch([0, 1], [0, 1]), 1.0, False, 0, torch.full((16,), -torch.inf)],
        ),
        (
            "mla_decode_asm@gfx950-mla_dec_stage1_bf16_a16w16_subQ128_mqa128",
            [_ONES, _ONES, *_batch([[0]], [1], [0, 1]), 1.0],
        ),
    ],
)
def test_a_shape_that_only_another_binary_takes_is_refused_in_the_name_of_the_pinned_one(contract, operands):
    architecture, _, binary = contract.partition("@")[2].partition("-")
    with emulating(architecture):
        kernel = BUILTINS["aiter-asm"].load(request_of(load_contract(contract)), architecture)
        with pytest.raises(ValueError, match=f"pins the binary {binary}, which is not"):
            kernel(*operands)


def test_every_name_can_be_typed_and_every_binary_is_there():
    assert all(re.fullmatch(r"\w+@gfx9(42|50)-[\w-]+", name) for name in every_choice())
    assert all(path.is_file() for choice in every_choice().values() for path in choice.binaries)


def test_a_hundred_binaries_are_judged_and_another_build_is_not(monkeypatch):
    assert {row.contract for row in read_judged()} <= every_choice().keys()
    assert int(re.search(r"(\d+) of 2,501", next(listing.families()))[1]) >= 100
    assert f"known        {ROUTER}" in listing.choices()
    monkeypatch.setattr(listing, "digest", lambda path: "another")
    assert f"not judged   {ROUTER}" in listing.choices()


def test_a_shipped_tile_that_does_not_fit_is_a_known_failure_and_no_error():
    contract = load_contract("moe_mxfp4_gpt_oss_a8@gfx950-a8w4-m64")
    with Runner(Options("synthetic", case=plan(contract, 1, 0)[0].id), in_processes) as runner:
        (result,) = runner.run(contract, ["aiter-triton"])
    assert result.status in ("known", "pass")  # which depends on Triton's version

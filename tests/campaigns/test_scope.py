"""A campaign that names no contract leaves out of a built-in kernel's cases what `check` does."""

from dataclasses import replace

import pytest

from kernelproof._campaigns.campaign import load_campaign
from kernelproof._campaigns.run import CommandLine, run_campaign
from kernelproof._running.cases import plan
from kernelproof.kernels._registry import BUILTINS
from support.campaigns import results


@pytest.fixture
def night(command, folder, monkeypatch):
    """Runs `nightly` for one of its contracts, on a quick kernel that has a slow one's traits."""

    def run(name, run_id, **traits):
        monkeypatch.setitem(BUILTINS, "torch", replace(BUILTINS["torch"], **traits))
        nightly = load_campaign("nightly", [], ["torch"], ["synthetic"], device="cpu")
        pairs = [pair for pair in nightly.selection.pairs if pair[0].name == name]
        nightly = replace(nightly, selection=replace(nightly.selection, pairs=pairs))
        run_campaign(nightly, CommandLine(folder / "s.db", run_id, ""), lambda *_: None, lambda _: None)
        (result,) = results(folder / "s.db", run_id)
        assert result.verdict == "pass"
        return pairs[0][0], [case.id for case in result.cases]

    return run


def test_a_slow_gemm_spends_each_nights_budget_on_new_weights_at_its_one_shape(night):
    nights = [night("gemm_row", run_id, slow_to_emulate=("gemm_row",))[1] for run_id in "ab"]
    assert all("-m5-n259-k515-" in each for ids in nights for each in ids)
    assert len({each for ids in nights for each in ids if each.startswith("bank")}) == 8


def test_a_kernel_that_compiles_each_size_gets_the_likeliest_ones(night):
    contract, ids = night("quantize_group128", "a", compiles_each_size=True)
    likeliest = [case.id for case in plan(contract, 0, 0) if case.sweep and case.sweep.foremost]
    assert [each for each in ids if "sweep" in each] == likeliest != []

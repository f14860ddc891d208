"""A campaign's way through AITER's binaries, here the eight of its assembly router."""

import json
from pathlib import Path

import pytest

from kernelproof._campaigns import case_runner
from kernelproof._campaigns.campaign import load_campaign
from kernelproof._campaigns.choices import with_choices
from kernelproof._execution.watched_executor import in_watched_processes
from kernelproof._schema import choices
from kernelproof.kernels._registry import Unavailable
from support.campaigns import results

STORE = Path("s.db")
CAMPAIGN = """
contracts = ["moe_routing_softmax"]
kernels = ["aiter-asm"]
banks = ["synthetic"]
choices = 3
budget.cases = 1
"""


@pytest.fixture
def routers(command, folder, monkeypatch):
    """Gives their names. Each is cut down to one probe."""
    try:
        names = [name for name in choices.every_choice() if "topksoftmax" in name]
    except Unavailable as reason:
        pytest.skip(str(reason))
    for name in names:
        monkeypatch.setitem(choices.every_choice()[name].keys, "probes", ["ordinary-values"])
    monkeypatch.setattr(case_runner, "in_watched_processes", in_watched_processes)
    (folder / "c.toml").write_text(CAMPAIGN)
    return names


def due(run_id):
    campaign = with_choices(load_campaign("c.toml", [], [], []), STORE, run_id)
    return [contract.name for contract, _ in campaign.selection.pairs[1:]]


def test_runs_take_the_choices_in_turn_and_a_resumed_one_keeps_its_own(campaign, command, routers):
    assert due("a") == routers[:3]
    for night in "ab":
        campaign("--run-id", night)
    ran = {night: {each.contract: each.verdict for each in results(STORE, night)[1:]} for night in "ab"}
    assert ran == {"a": dict.fromkeys(routers[:3], "pass"), "b": dict.fromkeys(routers[3:6], "pass")}
    assert due("a") == routers[:3] and due("c") == [*routers[6:], routers[0]]
    command("report", "--store", STORE, "--json", "r.json")
    assert not json.loads(Path("r.json").read_text())["changes"]


def test_a_choice_that_failed_stays(campaign, routers, monkeypatch):
    too_strict = {"max_rrmse": 0.0, "excuse_inside_envelope": False}
    monkeypatch.setitem(choices.every_choice()[routers[0]].keys, "implementation", too_strict)
    assert campaign("--run-id", "a")[0] == 1
    assert due("b") == [routers[0], *routers[3:6]]

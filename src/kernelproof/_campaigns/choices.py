"""Which of AITER's binaries and tiles a run takes beside its own contracts."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kernelproof._model.environment import EMULATED
from kernelproof._running.selection import select
from kernelproof._schema.choices import every_choice
from kernelproof._store import failures, history
from kernelproof._store.reader import Reader, open_reader
from kernelproof.kernels._registry import BUILTINS, Unavailable

from .campaign import Campaign


def with_choices(campaign: Campaign, path: Path, run_id: str) -> Campaign:
    """Gives the campaign with the choices that are due, or with those that a resumed run began with."""
    if not (offered := _offered(campaign)):
        return campaign
    if path.is_file() and path.stat().st_size:
        with open_reader(path) as store:
            names = _stored(store, run_id, offered)
            names = _due_in(store, campaign, offered) if names is None else names
    else:
        names = _due(campaign, offered, {})
    pairs = campaign.selection.pairs + (select(names, []).pairs if names else [])
    return replace(campaign, selection=replace(campaign.selection, pairs=pairs))


def _offered(campaign: Campaign) -> list[str]:
    """Gives the choices of the contracts and kernels that were named, or of all where none was."""
    selection = campaign.selection
    kernels, sources = selection.named_kernels or BUILTINS, {each.source for each, _ in selection.pairs}
    if campaign.choices and any(kernel in BUILTINS for kernel in kernels):
        with suppress(Unavailable):
            return [
                name
                for name, each in every_choice().items()
                if each.kernel in kernels and name not in sources
                if each.keys["extends"] in sources or not selection.named_contracts
            ]
    return []


def _stored(store: Reader, run_id: str, offered: list[str]) -> list[str] | None:
    run = store.find(run_id)
    return [pair.contract for pair in store.pairs(run) if pair.contract in offered] if run else None


def _due_in(store: Reader, campaign: Campaign, offered: list[str]) -> list[str]:
    """Gives the choices that are due. One that has failed stays in every run until that is settled."""
    failing = {each.contract for each in failures.unsettled(store, campaign.name) if not each.dismissed}
    others = [name for name in offered if name not in failing]
    return [name for name in offered if name in failing] + _due(campaign, others, history.last_runs(store))


def _due(campaign: Campaign, offered: list[str], last_runs: dict[str, int]) -> list[str]:
    """Gives those of each architecture that have waited longest. Among equals, the contracts take turns."""
    device, due = campaign.options.device, []
    for architecture in [device] if device in EMULATED else EMULATED:
        turns, order = Counter[str](), {}
        for name in (each for each in offered if f"@{architecture}-" in each):
            contract = name.partition("@")[0]
            turns[contract] += 1
            order[name] = last_runs.get(name, 0), turns[contract]
        due += sorted(order, key=order.__getitem__)[: campaign.choices]
    return due

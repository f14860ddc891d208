"""Beginning a run, or making sure that the one in the store is the one that is asked for."""

from dataclasses import replace

from kernelproof._errors import InputError
from kernelproof._execution.messages import Environment
from kernelproof._store.reader import Reader
from kernelproof._store.records import BankRecord, Pair, Run

from .campaign import Campaign
from .fingerprints import contract_place, differing, kernel_hashes, kernel_place
from .station import Loaded


def pairs_of(campaign: Campaign) -> list[Pair]:
    pairs = campaign.selection.pairs
    hashes = {kernel: kernel_hashes(kernel) for kernel in {each for _, kernels in pairs for each in kernels}}
    places = {kernel: kernel_place(kernel) for kernel in hashes}
    return [
        Pair(
            contract.name,
            campaign.label(kernel),
            contract.source,
            kernel,
            contract_place(contract),
            places[kernel],
            contract.digest,
            hashes[kernel],
        )
        for contract, kernels in pairs
        for kernel in kernels
    ]


def placed(pair: Pair, loaded: Loaded) -> Pair:
    where = loaded[pair.contract_source, pair.kernel_source]
    return replace(pair, reason=where) if isinstance(where, str) else replace(pair, environment=where)


def check_same(
    store: Reader, run: Run, campaign: Campaign, pairs: list[Pair], banks: list[BankRecord]
) -> None:
    before = store.pairs(run)
    changes = [
        *_changes("contract", *({p.contract: p.contract_hash for p in each} for each in (before, pairs))),
        *_changes("bank", *({b.name: b.fingerprint for b in each} for each in (store.banks(run), banks))),
    ]
    old, new = ({pair.kernel: pair.kernel_hashes for pair in each} for each in (before, pairs))
    changes += _changes("kernel", dict.fromkeys(old, ""), dict.fromkeys(new, ""))
    for kernel in old:
        if kernel in new and (files := differing(old[kernel], new[kernel])):
            changes.append(f"kernel {kernel} has changed, in {', '.join(files[:3])}")
    if not changes:
        changes += _changes(
            "kernel", *({f"{p.kernel} on {p.contract}": "" for p in each} for each in (before, pairs))
        )
    changes += [
        f"{key} was {_shown(run.settings.get(key))} and is now {_shown(value)}"
        for key, value in campaign.settings.items()
        if run.settings.get(key) != value
    ]
    _refuse(run, changes)


def check_same_place(store: Reader, run: Run, loaded: Loaded, pairs: list[Pair]) -> None:
    """Another GPU may take over, but not a CPU, and not another version of a library."""
    now = {(pair.contract, pair.kernel): placed(pair, loaded) for pair in pairs}
    changes = []
    for pair in store.pairs(run):
        old, new = pair.environment, now[pair.contract, pair.kernel]
        if old and not new.environment:
            changes.append(f"kernel {pair.kernel} can no longer run: {new.reason}")
        elif old and new.environment:
            changes += [f"kernel {pair.kernel} has changed: {each}" for each in moved(old, new.environment)]
    _refuse(run, list(dict.fromkeys(changes)))


def moved(old: Environment, new: Environment) -> list[str]:
    if (old.device == "cpu") != (new.device == "cpu"):
        return [f"it ran on {old.device} and would now run on {new.device}"]
    if ("hip" in old.versions) != ("hip" in new.versions):  # each vendor has its own builds
        return []
    return [
        f"{name} was {version} and is now {new.versions[name]}"
        for name, version in old.versions.items()
        if new.versions.get(name, version) != version
    ]


def _changes(kind: str, old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{kind} {name} " + ("is new" if name not in old else "has changed" if name in new else "is left out")
        for name in differing(old, new)
    ]


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)


def _refuse(run: Run, changes: list[str]) -> None:
    if changes:
        more = f"; and {len(changes) - 6} more" if len(changes) > 6 else ""
        raise InputError(f"cannot resume run {run.id}: {'; '.join(changes[:6])}{more}. Give another --run-id")

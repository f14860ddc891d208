"""Beginning a run, or making sure that the one in the store is the one that is asked for."""

from dataclasses import replace

from kernelproof._errors import InputError
from kernelproof._model.environment import Environment
from kernelproof._schema.known_failures import recorded_failures
from kernelproof._store.reader import Reader
from kernelproof._store.records import BankRecord, Pair, Run

from .campaign import Campaign
from .case_runner import Loaded
from .fingerprints import contract_place, differing, kernel_hashes, kernel_place
from .planning import is_still_known

WRITES = "last_writes"  # among a run's settings, from format 2 on
_MOST_NAMED = 3


def is_of_format_1(run: Run) -> bool:
    return WRITES not in run.settings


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


def with_environment(pair: Pair, loaded: Loaded) -> Pair:
    where = loaded[pair.contract_source, pair.kernel_source]
    return replace(pair, reason=where) if isinstance(where, str) else replace(pair, environment=where)


def check_same(
    store: Reader,
    run: Run,
    campaign: Campaign,
    pairs: list[Pair],
    banks: list[BankRecord],
    writes: dict[str, int],
) -> None:
    if is_of_format_1(run):
        raise InputError(
            f"cannot resume run {run.id}: an earlier kernelproof began it, and kept no record of what its "
            "kernels loaded. Give another --run-id; `kernelproof report` still reads this one"
        )
    before = store.pairs(run)
    changes = [
        *_changes("contract", *({p.contract: p.contract_hash for p in each} for each in (before, pairs))),
        *_changes("bank", *({b.name: b.fingerprint for b in each} for each in (store.banks(run), banks))),
    ]
    old, new = ({pair.kernel: pair.kernel_hashes for pair in each} for each in (before, pairs))
    changes += _changes("kernel", dict.fromkeys(old, ""), dict.fromkeys(new, ""))
    changes += _edits({kernel: differing(old[kernel], new[kernel]) for kernel in old if kernel in new})
    if not changes:
        changes += _changes(
            "kernel", *({f"{p.kernel} on {p.contract}": "" for p in each} for each in (before, pairs))
        )
    changes += [
        f"{key} was {_shown(run.settings.get(key))} and is now {_shown(value)}"
        for key, value in campaign.settings.items()
        if run.settings.get(key) != value
    ]
    if run.campaign != campaign.name:
        changes.append(f"it is a run of the campaign {run.campaign}")
    changes = changes or [
        f"bank {name} has been written to" for name in differing(run.settings[WRITES], writes)
    ]
    _refuse(run, changes or _no_longer_known(store, run, campaign, pairs))


def check_same_files(run: Run, changed: dict[str, list[str]]) -> None:
    _refuse(run, _edits(changed))


def _edits(changed: dict[str, list[str]]) -> list[str]:
    return [
        f"kernel {kernel} has changed, in {', '.join(files[:_MOST_NAMED])}"
        for kernel, files in changed.items()
        if files
    ]


def _no_longer_known(store: Reader, run: Run, campaign: Campaign, pairs: list[Pair]) -> list[str]:
    """Names the results with a failure that was excused as known, and would not be now."""
    contracts = {contract.name: contract for contract, _ in campaign.selection.pairs}
    sources, known = {pair.kernel: pair.kernel_source for pair in pairs}, recorded_failures()
    lapsed = []
    for pair in (each for each in store.pairs(run) if each.known):
        blank = replace(store.result(run, pair, []), kernel=sources[pair.kernel])
        cases = (replace(case, id=case.id.partition("@")[0]) for case in store.cases(pair) if case.known)
        if not all(is_still_known(blank, case, contracts[pair.contract], known) for case in cases):
            lapsed.append(f"the known failures have changed for {pair.kernel} on {pair.contract}")
    return lapsed


def check_same_place(store: Reader, run: Run, loaded: Loaded, pairs: list[Pair]) -> None:
    """Refuses to resume on another kind of device or another version of a library."""
    now = {(pair.contract, pair.kernel): with_environment(pair, loaded) for pair in pairs}
    changes = []
    for pair in store.pairs(run):
        old, new = pair.environment, now[pair.contract, pair.kernel]
        if old and not new.environment:
            changes.append(f"kernel {pair.kernel} can no longer run: {new.reason}")
        elif not old and new.environment:
            changes.append(f"kernel {pair.kernel} was skipped, and can now run")
        elif old and new.environment:
            changes += [
                f"kernel {pair.kernel} has changed: {each}"
                for each in environment_changes(old, new.environment)
            ]
    _refuse(run, list(dict.fromkeys(changes)))


def environment_changes(old: Environment, new: Environment) -> list[str]:
    if (old.device.partition(":")[0], old.architecture) != (new.device.partition(":")[0], new.architecture):
        before, now = (e.device + (f" ({e.architecture})" if e.architecture else "") for e in (old, new))
        return [f"it ran on {before} and would now run on {now}"]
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

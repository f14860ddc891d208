"""A campaign's failures that a run has neither repeated nor settled, in words."""

import shlex
from collections.abc import Iterator

from kernelproof._store import failures
from kernelproof._store.failures import StoredFailure
from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run

from .model import RunChange
from .text import counted, listed


def left_open(reader: Reader, run: Run, until_now: bool = False) -> list[RunChange]:
    """Gives a change for each result with earlier failures that have not passed since, dismissed or not."""
    present = {pair.track: pair for pair in reader.pairs(run)}
    groups: dict[tuple[int, str | None], list[StoredFailure]] = {}
    for failure in failures.unsettled(reader, run.campaign, None if until_now else run.number):
        if failure.run_number != run.number:
            groups.setdefault((failure.track, failure.dismissed), []).append(failure)
    changes = []
    for (track, reason), group in groups.items():
        pair, last = present.get(track), group[-1]
        names = (pair or last).contract, (pair or last).kernel
        text = f"{counted(len(group), 'case')} failed, most recently in run {last.run}, with no pass since."
        if reason:
            changes.append(RunChange("dismissed", f"{text} The reason given: {reason}", *names))
        else:
            wants = _what_it_takes(reader, run, pair, group) if pair else ["This run leaves it out."]
            changes.append(RunChange("not-retried", " ".join([text, *wants]), *names))
    return changes


def lack_of(changes: list[RunChange]) -> str | None:
    """Says why these changes keep a run from passing, if they do."""
    subjects = [change.subject for change in changes if change.kind == "not-retried"]
    if not subjects:
        return None
    return f"No evidence: an earlier failure of {listed(subjects)} has neither passed nor been dismissed."


def dismiss_command(store: str, run: Run, change: RunChange) -> str:
    words = ["kernelproof", "dismiss", "--store", store, "--run-id", run.id]
    return shlex.join(
        [*words, f"--contract={change.contract}", f"--kernel={change.kernel}", "--reason", "WHY"]
    )


def _what_it_takes(reader: Reader, run: Run, pair: Pair, group: list[StoredFailure]) -> Iterator[str]:
    if others := [place for each in group for place in reversed(each.places) if place not in pair.places]:
        yield f"It takes a pass by the same files: {listed(others)}."
    contents = {bank.fingerprint for bank in reader.banks(run)}
    if banks := [each.bank.name for each in group if each.bank and each.bank.fingerprint not in contents]:
        yield f"It takes a pass on {listed(banks)}, with the contents of that time."
    if not others and not banks:
        yield f"It takes a pass on {listed(each.sites[0] for each in group)}."

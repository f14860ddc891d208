"""Setting failures aside that can no longer be settled by a pass."""

import os

from kernelproof._errors import InputError, suggestion
from kernelproof._store import failures
from kernelproof._store.failures import StoredFailure
from kernelproof._store.reader import Reader
from kernelproof._store.records import Run


def choose(
    store: Reader, run: Run, contract: str | None, kernel: str | None, case: str | None
) -> list[StoredFailure]:
    """Gives the unsettled failures of the run's campaign that these names fit. None fits all."""
    found = [each for each in failures.unsettled(store, run.campaign) if not each.dismissed]
    # A report shows a failure under the run's names.
    renamed = {pair.track: pair for pair in store.pairs(run)}
    for at, (kind, name) in enumerate((("contract", contract), ("kernel", kernel))):
        if name is None or not found:
            continue
        names = [getattr(each, kind) for each in found]
        found = [
            each
            for each in found
            if name in (getattr(each, kind), getattr(renamed.get(each.track), kind, None))
            or os.path.realpath(name) == each.places[at]
        ]
        if not found:
            hint = suggestion(name, dict.fromkeys(names))
            raise InputError(
                f"campaign {run.campaign} has no unsettled failure of the {kind} {name!r}; {hint}"
            )
    if case is not None:
        found = [each for each in found if case in (each.id, each.bank and f"{each.id}@{each.bank.name}")]
    if not found:
        raise InputError(f"campaign {run.campaign} has no unsettled failure{f' of {case}' if case else ''}")
    return found

"""Choosing a stored case, and building its operands again."""

import contextlib
import os
from dataclasses import dataclass, replace

from kernelproof._errors import InputError, suggestion
from kernelproof._model.result import CaseResult
from kernelproof._running.prepared import PreparedCase, one_blas_thread
from kernelproof._running.scale_rules import failing_alone
from kernelproof._store.reader import Reader
from kernelproof._store.records import BankRecord, Pair, Run, case_from
from kernelproof.fixtures._locate import SYNTHETIC, open_bank

from .fingerprints import contract_of, same_bank, same_contract
from .rotation import find_planned
from .start import is_of_format_1


@dataclass(frozen=True)
class ExportedCase:
    run: Run
    pair: Pair
    id: str
    bank: BankRecord | None
    result: CaseResult


def choose(
    store: Reader, run: Run, contract: str | None, kernel: str | None, case: str | None
) -> ExportedCase:
    """Gives the named case, or else the first failure. New failures come before errors and known ones."""
    pairs = store.pairs(run)
    for kind, name in (("contract", contract), ("kernel", kernel)):
        names = dict.fromkeys(getattr(pair, kind) for pair in pairs)
        pairs = [pair for pair in pairs if name is None or _is_named(pair, kind, name)]
        if name is not None and not pairs:
            raise InputError(f"run {run.id} has no {kind} {name!r}; {suggestion(name, names)}")
    wanted = "? IN (c.id, c.id || '@' || name)" if case else "? IS NULL AND verdict IN ('fail', 'error')"
    row = store.query(
        "SELECT result, c.id, name, origin, fingerprint, content "
        "FROM cases c JOIN details USING (number) LEFT JOIN banks b ON b.number = bank "
        f"WHERE result IN ({', '.join(str(pair.number) for pair in pairs)}) AND {wanted} "
        "ORDER BY verdict NOT IN ('fail', 'error'), known, verdict != 'fail', c.number",
        case or None,
    ).fetchone()
    if row is None:
        what = f"case {case} that has ended" if case else "failing case"
        raise InputError(f"run {run.id} has no {what}{' there' if contract or kernel else ''}")
    pair = next(pair for pair in pairs if pair.number == row["result"])
    bank = BankRecord(*row[2:5]) if row["name"] else None
    return ExportedCase(run, pair, row["id"], bank, case_from(row["content"]))


@one_blas_thread
def rebuild(stored: ExportedCase, bank: str | None) -> PreparedCase:
    """Builds a stored case's operands again. `bank` is where the run's bank is now, if it has moved."""
    if stored.bank is None:
        weights = open_bank(SYNTHETIC)  # a probe reads none
    else:
        weights = same_bank(replace(stored.bank, name=bank or stored.bank.name))
    folder = stored.run.settings.get("folder", "")
    # Since format 1, contracts have gained shapes and keys, so there another digest does not show an edit.
    load = contract_of if is_of_format_1(stored.run) else same_contract
    with contextlib.chdir(folder if os.path.isdir(folder) else "."):  # where its project is found
        contract = failing_alone(load(stored.pair), stored.result)
    prepared = PreparedCase.of(contract, find_planned(contract, stored.id), weights)
    then, now = stored.result.weights, prepared.operands.provenance
    if then and now and _tensors(then) != _tensors(now.weights):
        raise InputError(f"{stored.id} ran on {then}, and this kernelproof would build it from {now.weights}")
    return prepared


def _tensors(weights: str) -> set[str]:
    return set(weights.split(", "))


def _is_named(pair: Pair, kind: str, name: str) -> bool:
    return getattr(pair, kind) == name or getattr(pair, f"{kind}_source") in (name, os.path.abspath(name))

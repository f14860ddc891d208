"""A campaign's failures that have not passed since, and that a run did not try."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run

from .model import Change
from .text import counted, listed

# Every later try of a failure is a retry, so the index of troubled cases holds all that can settle it.
_UNTRIED = """
    SELECT track, contract, kernel, contract_place, kernel_place, runs.id AS run, banks.name AS bank,
        cases.bank IN (SELECT bank FROM run_banks WHERE run = ?1) AS same_contents
    FROM (
        SELECT max(iif(verdict = 'pass' OR c.known, c.number, 0)) AS settled, max(run) AS last_run,
            max(iif(verdict = 'pass' OR c.known OR campaign != ?2, 0, c.number)) AS failure
        FROM runs JOIN results r ON r.run = runs.number
            CROSS JOIN cases c INDEXED BY cases_troubled ON c.result = r.number
        WHERE run <= ?1 AND (retry OR verdict IN ('fail', 'error')) AND verdict != 'skipped'
        GROUP BY contract_place, kernel_place, c.bank, c.id
        HAVING failure > settled AND last_run < ?1
    ) JOIN cases ON cases.number = failure JOIN results ON results.number = result
        JOIN runs ON runs.number = results.run LEFT JOIN banks ON banks.number = cases.bank
    ORDER BY track, failure DESC"""


def untried(reader: Reader, run: Run, pairs: list[Pair]) -> Iterator[Change]:
    """One for each result, whichever run this one is compared with."""
    present = {pair.track: pair for pair in pairs}
    banks = {bank.name for bank in reader.banks(run)}
    for track, group in groupby(reader.query(_UNTRIED, run.number, run.campaign), itemgetter("track")):
        rows, pair = list(group), present.get(track)
        text = (
            f"{counted(len(rows), 'case')} failed, most recently in run {rows[0]['run']}, "
            "with no pass since and no try in this run."
        )
        places = (row[key] for row in rows for key in ("kernel_place", "contract_place"))
        if pair and (others := [place for place in places if place not in pair.places]):
            text += f" It takes a pass by the same files: {listed(others)}."
        if changed := [row["bank"] for row in rows if row["bank"] in banks and not row["same_contents"]]:
            text += f" It takes a pass on the earlier contents of {listed(changed)}."
        names = (pair.contract, pair.kernel) if pair else (rows[0]["contract"], rows[0]["kernel"])
        yield Change("not-retried", text, *names)

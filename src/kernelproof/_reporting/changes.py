"""What is different from the earlier run, result by result."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelproof._execution.footprint import has_changed
from kernelproof._model.result import FAILING
from kernelproof._schema.choices import names_choices
from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run

from .earlier import has_run
from .machines import machine_changes
from .matching_cases import matched, samples
from .model import ReportEntry, RunChange
from .text import clipped, counted, listed
from .wording import cause

_VERDICTS = """
    SELECT bank, id, verdict FROM results JOIN cases ON cases.result = results.number
    WHERE track = ? AND contract_place = ? AND kernel_place = ? AND run BETWEEN ? AND ?
        AND verdict != 'skipped'
    ORDER BY run"""


@dataclass(frozen=True)
class RunComparison:
    reader: Reader
    earlier: Run
    history: list[Run]  # the reported run is the last

    def changes(self, entries: list[ReportEntry]) -> Iterator[RunChange]:
        before = {pair.track: pair for pair in self.reader.pairs(self.earlier)}
        for entry in entries:
            if found := self._outcome(entry, before.get(entry.pair.track)):
                yield RunChange(*found, *entry.key)
        present = {entry.pair.track for entry in entries}
        for track, pair in before.items():
            takes_turns = names_choices(pair.contract) and pair.status not in FAILING
            if track not in present and has_run(pair) and not takes_turns:
                failed = ", and had failed" if pair.status in FAILING else ""
                yield RunChange(
                    "not-run", f"It is not in this run's plan{failed}.", pair.contract, pair.kernel
                )
        yield from self._edits([(before[e.pair.track], e.pair) for e in entries if e.pair.track in before])
        yield from machine_changes(self.reader, list(before.values()), [entry.pair for entry in entries])
        yield from self._banks()

    def _outcome(self, entry: ReportEntry, then: Pair | None) -> tuple[str, str] | None:
        if entry.failing:
            return self._failure(entry, then)
        if entry.status == "skipped":
            return ("not-run", clipped(entry.reason or "", 300)) if then and has_run(then) else None
        if not entry.finished or (not then and names_choices(entry.pair.contract)):
            return None
        if not then or not has_run(then):
            is_new = not then or self.earlier.ended or then.reason
            return ("added", f"{counted(entry.ran, 'case')} ran, and none had before.") if is_new else None
        if entry.status == "pass" and then.status != "pass" and (found := self._recovery(then)):
            return found
        if entry.status == "known" and (then.status in FAILING or self._turned(entry, "fail")):
            return "now-known", f"It fails {counted(entry.pair.known, 'case')}, all on record as known."
        if entry.pair.skipped and (skipped := self._turned(entry, "skipped")):
            return "more-skips", f"{counted(skipped, 'case')} skipped that passed when last tried."
        return None

    @property
    def _before(self) -> list[int]:
        return [run.number for run in self.history if run.number <= self.earlier.number]

    def _turned(self, entry: ReportEntry, verdict: str) -> int:
        """Gives how many of the cases with this verdict passed when they were last tried."""
        now = [c for c in samples(self.reader, entry.pair, [self.history[-1].number]) if c.verdict == verdict]
        return sum(then.verdict == "pass" for _, then in matched(self.reader, entry.pair, now, self._before))

    def _failure(self, entry: ReportEntry, then: Pair | None) -> tuple[str, str]:
        failed = [case for case in samples(self.reader, entry.pair, [self.history[-1].number]) if case.failed]
        pairs = matched(self.reader, entry.pair, failed, self._before)
        turned = sum(before.verdict == "pass" for _, before in pairs)
        text = f"{len(failed)} of {counted(entry.ran, 'case')} did not pass"
        if then and then.status in FAILING and not turned:
            return "still-failing", f"{text}. It has failed since run {self._failing_since(then)}."
        if turned:
            text += f"; {turned} of them passed when last tried."
        elif then and has_run(then) and not pairs:
            text += ", all on operands that had not run before, so the fault may be old."
        else:
            text += "." if then and has_run(then) else ". It did not run last time."
        kind = "more-failures" if then and then.status in FAILING else "new-failure"
        return kind, text + cause(entry.result)

    def _failing_since(self, then: Pair) -> str:
        sql = "SELECT run, status FROM results WHERE track = ?"
        statuses = dict(map(tuple, self.reader.query(sql, then.track)))
        since = self.earlier
        for run in reversed(self.history[: len(self._before)]):
            if statuses.get(run.number) in FAILING:
                since = run
            elif run.ended and statuses.get(run.number) in ("pass", "known"):
                break
        return since.id

    def _recovery(self, then: Pair) -> tuple[str, str] | None:
        """Reports a fix if every failed case has passed again, on the same weights and by the same files."""
        failed = [case for case, verdict in self._verdicts(then, self.earlier).items() if verdict in FAILING]
        latest = self._verdicts(then, self.history[-1])
        if any(latest[case] != "pass" for case in failed):
            return None
        return "fixed", f"What had failed ran again and passed: {counted(len(failed), 'case')}."

    def _verdicts(self, then: Pair, last: Run) -> dict[tuple[int | None, str], str]:
        """Gives each case's latest verdict by the same files, from the earlier run to `last`."""
        rows = self.reader.query(_VERDICTS, then.track, *then.places, self.earlier.number, last.number)
        return {(bank, case): verdict for bank, case, verdict in rows}

    def _banks(self) -> Iterator[RunChange]:
        before, after = (
            {bank.name: bank.fingerprint for bank in self.reader.banks(run)}
            for run in (self.earlier, self.history[-1])
        )
        if before.keys() != after.keys():
            yield RunChange("bank", f"{', '.join(before)} → {', '.join(after)}")
        for name in after:
            if before.get(name, after[name]) != after[name]:
                yield RunChange("bank", f"{name} has other contents.")

    def _edits(self, pairs: list[tuple[Pair, Pair]]) -> Iterator[RunChange]:
        """Yields a change for each contract and each kernel that was edited, however many results it has."""
        for then, now in {now.contract: (then, now) for then, now in pairs}.values():
            if then.contract_hash != now.contract_hash:
                text = f"Its hash went from {then.contract_hash[:12]} to {now.contract_hash[:12]}."
                yield RunChange("contract", text, contract=now.contract)
        for then, now in {now.kernel: (then, now) for then, now in pairs}.values():
            # Other cases may load other files, so only those that both runs loaded are compared.
            names = []
            footprints = (
                self.reader.footprint(self.earlier, then.kernel),
                self.reader.footprint(self.history[-1], now.kernel),
            )
            for old, new in ((then.kernel_hashes, now.kernel_hashes), footprints):
                names += [
                    key for key in sorted(old.keys() & new.keys()) if has_changed(key, old[key], new[key])
                ]
            if names:
                yield RunChange("kernel", f"It differs in {listed(names)}.", kernel=now.kernel)

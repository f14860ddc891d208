"""What became of each edit of a kernel's source, as plain data and for a terminal."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from kernelproof._model.environment import Environment
from kernelproof._results.terminal import say
from kernelproof._running.selection import FAILED, HOLDS, NO_EVIDENCE

Fate = Literal["caught", "survived", "raised", "refused", "crashed", "hung"]


@dataclass
class EditResult:
    file: str
    line: int
    kind: str
    before: str
    after: str
    ran: bool | None  # whether any case runs its line; unknown in compiled code
    fate: Fate = "survived"
    case: str | None = None  # the first on which it did not pass
    check: str | None = None
    message: str | None = None


@dataclass
class SourceReport:
    contract: str
    kernel: str
    contract_hash: str
    bank: str
    seed: int
    environment: Environment | None
    emulated: str | None  # the architecture whose machine code ran on the CPU
    cases: int  # that the unedited kernel passes
    skipped_cases: int
    notices: list[str]
    status: int = NO_EVIDENCE
    summary: str = ""
    edits: list[EditResult] = field(default_factory=list)
    format: int = 1

    def conclude(self) -> None:
        counts = Counter(edit.fate for edit in self.edits)
        caught, survived = counts["caught"], counts["survived"]
        self.status = FAILED if survived else HOLDS if caught else NO_EVIDENCE
        self.summary = (
            f"{'No evidence: ' if self.status == NO_EVIDENCE else ''}{len(self.edits)} edits: "
            f"{caught} caught, {survived} survived, {len(self.edits) - caught - survived} gave no result."
        )


def show(report: SourceReport) -> None:
    if apart := [edit for edit in report.edits if edit.fate not in ("caught", "survived")]:
        say("These edits gave no result to judge, and do not count as caught:", "yellow")
        for edit in apart:
            cause = (edit.message or "").partition("\n")[0][:160]
            say(f"{_lines(edit)}\n    {edit.fate}: {cause}")
    if survivors := [edit for edit in report.edits if edit.fate == "survived"]:
        say("These edits survived. Each is harmless, or a fault that no case shows:", "bold red")
        for edit in survivors:
            say(_lines(edit))
    if checks := Counter(edit.check for edit in report.edits if edit.fate == "caught"):
        say(f"Caught by: {', '.join(f'{check} {count}' for check, count in checks.most_common())}.")
    if report.edits and report.environment:
        place = f"on an emulated {report.emulated}" if report.emulated else f"on {report.environment.device}"
        skipped = f" ({report.skipped_cases} more skipped)" if report.skipped_cases else ""
        say(f"{report.cases} cases of {report.contract} {place}{skipped}; bank {report.bank}.")
    for notice in report.notices:
        say(notice, "bold yellow")
    say(report.summary, "green" if report.status == HOLDS else "bold red")


def _lines(edit: EditResult) -> str:
    note = " (this line never ran)" if edit.ran is False else ""
    return f"  {edit.file}:{edit.line}: {edit.kind}{note}\n    - {edit.before}\n    + {edit.after}"

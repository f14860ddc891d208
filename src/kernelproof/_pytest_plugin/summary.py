"""The table, the JSON and the exit status, all from test reports, which also arrive from xdist's workers."""

import base64
import io
import pickle
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernelproof._model.result import Result
from kernelproof._results import files, terminal
from kernelproof._results.json_report import to_json
from kernelproof._running.selection import Selection


@dataclass
class Message:
    """What one test found. It goes from this run's tests to its summary, and never through a file."""

    result: Result | None = None
    mutation_lines: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # for the last line
    bad_input: str | None = None
    cut_short: bool = False  # its test did not end, so pytest does not show its failures


def encode(found: object) -> str:
    """Gives an object as text, which is all that xdist sends with a test's report."""
    return base64.b64encode(pickle.dumps(found)).decode()


def decode(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


class Summary:
    def __init__(self) -> None:
        self._messages: list[Message] = []

    def add(self, encoded: str) -> None:
        self._messages.append(decode(encoded))

    def add_cut_short(self, results: list[Result]) -> None:
        """Takes results that no test has reported, as the run was stopped."""
        reported = {(each.contract, each.kernel) for each in self.results}
        self._messages += [
            Message(each, cut_short=True) for each in results if (each.contract, each.kernel) not in reported
        ]

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for each in self._messages for caveat in each.caveats))

    @property
    def bad_input(self) -> str | None:
        return next((each.bad_input for each in self._messages if each.bad_input), None)

    def lacks_evidence(
        self, selection: Selection, selected: list[tuple[str, str]], named: bool
    ) -> str | None:
        """Says what was left unchecked. What the project names counts only if its test was selected."""
        if not named:
            contracts, kernels = ({pair[i] for pair in selected} for i in (0, 1))
            selection = replace(
                selection,
                named_contracts=tuple(each for each in selection.named_contracts if each in contracts),
                named_kernels=tuple(each for each in selection.named_kernels if each in kernels),
            )
        reported = {(each.contract, each.kernel) for each in self.results}
        silent = [
            Result(*pair, "", "", 0, reason="its test did not check it")
            for pair in dict.fromkeys(selected)
            if pair not in reported
        ]
        return selection.left_unchecked(self.results + silent)

    def write_json(self, path: Path, exit_status: int) -> None:
        if self.results:
            files.write(path, to_json(self.results, self.notices, exit_status=exit_status).encode())

    def sections(self) -> dict[str, str]:
        sections = {}
        if self.results:
            with redirect_stdout(io.StringIO()) as text:
                terminal.show_failures(
                    [each.result for each in self._messages if each.result and each.cut_short]
                )
                terminal.show(self.results, self.notices, failures=False)
            sections["kernelproof"] = text.getvalue()
        if lines := [line for each in self._messages for line in each.mutation_lines]:
            sections["kernelproof mutation"] = terminal.printable("\n".join([*lines, *self.notices, ""]))
        return sections

    @property
    def results(self) -> list[Result]:
        return [each.result for each in self._messages if each.result]

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(notice for each in self._messages for notice in each.notices))

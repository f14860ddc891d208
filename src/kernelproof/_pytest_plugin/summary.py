"""The table, the JSON and the exit status, all from test reports, which also arrive from xdist's workers."""

import base64
import io
import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console

from kernelproof._cli import files
from kernelproof._results import terminal
from kernelproof._results.json_report import to_json
from kernelproof._results.model import Result
from kernelproof._running.selection import Selection


@dataclass
class Message:
    """What one test found. It goes from this run's tests to its summary, and never through a file."""

    result: Result | None = None
    mutation_lines: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    bad_input: str | None = None

    def encode(self) -> str:
        return base64.b64encode(pickle.dumps(self)).decode()


class Summary:
    def __init__(self) -> None:
        self._messages: list[Message] = []

    def add(self, encoded: str) -> None:
        self._messages.append(pickle.loads(base64.b64decode(encoded)))

    @property
    def bad_input(self) -> str | None:
        return next((each.bad_input for each in self._messages if each.bad_input), None)

    def lacks_evidence(
        self, selection: Selection, selected: list[tuple[str, str]], named: bool
    ) -> str | None:
        """What the project names is owed evidence only if its test was selected."""
        if not named:
            contracts, kernels = ({pair[i] for pair in selected} for i in (0, 1))
            selection = replace(
                selection,
                named_contracts=tuple(each for each in selection.named_contracts if each in contracts),
                named_kernels=tuple(each for each in selection.named_kernels if each in kernels),
            )
        return selection.lacks_evidence(
            [(r.contract, r.kernel) for r in self._results if r.verdict != "skipped"]
        )

    def write_json(self, path: Path) -> None:
        if self._results:
            files.write(path, to_json(self._results, self._notices).encode())

    def sections(self) -> dict[str, str]:
        sections = {}
        if self._results:
            text = io.StringIO()
            terminal.show(Console(file=text), self._results, self._notices, failures=False)
            sections["kernelproof"] = text.getvalue()
        if lines := [line for each in self._messages for line in each.mutation_lines]:
            sections["kernelproof mutation"] = terminal.printable("\n".join([*lines, *self._notices, ""]))
        return sections

    @property
    def _results(self) -> list[Result]:
        return [each.result for each in self._messages if each.result]

    @property
    def _notices(self) -> list[str]:
        return list(dict.fromkeys(notice for each in self._messages for notice in each.notices))

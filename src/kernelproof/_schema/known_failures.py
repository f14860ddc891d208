"""Known failures, as data: which kernel fails which cases at which versions, and why."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

import kernelproof
from kernelproof._execution.names import check_name, identity, rebase
from kernelproof._results.model import Result

from .contract import Table
from .project import Project, current_project, rebase_contract
from .toml_files import read_toml, validate

_FILE = Path(kernelproof.__file__).parent / "kernels" / "known_failures.toml"
_Patterns = Annotated[list[str], Field(min_length=1)]


class KnownFailure(Table):
    kernel: str
    versions: dict[str, _Patterns] = Field(default_factory=dict)  # by library
    contracts: _Patterns  # an entry for a built-in one also covers those that extend it
    cases: _Patterns
    checks: _Patterns  # any other finding in the same case is a new failure
    reason: str

    def covers(self, result: Result, lineage: tuple[str, ...]) -> bool:
        versions = result.environment.versions if result.environment else {}
        return (
            identity(result.kernel) == identity(self.kernel)
            and any(_matches(name, self.contracts) for name in (result.contract, *lineage))
            and all(
                name in versions and _matches(versions[name], each) for name, each in self.versions.items()
            )
        )


class _File(Table):
    failure: list[KnownFailure] = Field(default_factory=list)


def recorded_failures() -> list[KnownFailure]:
    """Those of the built-in kernels, and those of the current project."""
    return _shipped() + failures_of(current_project())


def failures_of(project: Project) -> list[KnownFailure]:
    if project.file is None:
        return []
    failures, root = [], project.file.parent
    for i, entry in enumerate(project.known_failures):
        failure = validate(KnownFailure, entry, project.file, f"tool.kernelproof.known_failures[{i}]")
        with project.blamed(f"known_failures[{i}].kernel"):
            check_name(failure.kernel, root)
        # A contract that is given as a file goes by its short name, or by its path if two share that.
        contracts = [
            name
            for each in failure.contracts
            for name in (
                Path(each.rpartition(":")[2]).name.removesuffix(".toml"),
                rebase_contract(each, root),
            )
        ]
        failures.append(
            failure.model_copy(update={"kernel": rebase(failure.kernel, root), "contracts": contracts})
        )
    return failures


@cache
def _shipped() -> list[KnownFailure]:
    return validate(_File, read_toml(_FILE), _FILE).failure


def mark_known(result: Result, lineage: tuple[str, ...], failures: list[KnownFailure]) -> list[KnownFailure]:
    """Marks the failed cases that are known. Returns the entries whose cases ran and all passed."""
    passing = []
    for failure in failures:
        if not failure.covers(result, lineage):
            continue
        cases = [
            case for case in result.cases if case.verdict != "skipped" and _matches(case.id, failure.cases)
        ]
        for case in cases:
            if case.verdict == "fail" and all(_matches(each.check, failure.checks) for each in case.findings):
                case.known, case.reason = True, failure.reason
        if cases and all(case.verdict == "pass" for case in cases):
            passing.append(failure)
    return passing


def _matches(text: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)

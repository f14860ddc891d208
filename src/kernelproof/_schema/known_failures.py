"""Known failures, as data: which kernel fails which cases at which versions, and why."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

import kernelproof
from kernelproof._results.model import Result

from .contract import Table
from .toml_files import read_toml, validate

_FILE = Path(kernelproof.__file__).parent / "kernels" / "known_failures.toml"
_Patterns = Annotated[list[str], Field(min_length=1)]


class KnownFailure(Table):
    kernel: str
    versions: Annotated[dict[str, _Patterns], Field(min_length=1)]  # by library
    contracts: _Patterns  # built-in ones; an entry also covers those that extend them
    cases: _Patterns
    checks: _Patterns  # any other finding in the same case is a new failure
    reason: str

    def covers(self, result: Result, lineage: tuple[str, ...]) -> bool:
        versions = result.environment.versions if result.environment else {}
        return (
            result.kernel == self.kernel
            and any(_matches(name, self.contracts) for name in lineage)
            and all(
                name in versions and _matches(versions[name], each) for name, each in self.versions.items()
            )
        )


class _File(Table):
    failure: list[KnownFailure] = Field(default_factory=list)


@cache
def recorded_failures() -> list[KnownFailure]:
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

"""Known failures, as data: which kernel fails which cases in which way, and why."""

import math
import os
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field, PrivateAttr

import kernelproof
from kernelproof._errors import InputError
from kernelproof._execution.names import check_name, identity, rebase
from kernelproof._model.contract import Ceiling, Contract, TomlTable
from kernelproof._model.result import CaseResult, Finding, Result

from .load import builtin_names, means_builtin
from .own_operations import operations_in, python_file_of
from .project import Project, current_project
from .toml_files import read_toml, validate

_FILE = Path(kernelproof.__file__).parent / "kernels" / "known_failures.toml"
_Patterns = Annotated[list[str], Field(min_length=1)]
_ANY = ["*"]


class KnownFailure(TomlTable):
    kernel: str
    versions: dict[str, _Patterns] = Field(default_factory=dict)  # by library
    architectures: _Patterns = _ANY  # such as gfx942, sm_90 or cpu
    only_emulated: bool = False  # it does not show on a GPU, so a pass there does not mean that it is fixed
    contracts: _Patterns  # an entry for a built-in one also covers those that extend it
    cases: _Patterns
    checks: _Patterns  # any other finding in the same case is a new failure
    messages: _Patterns = _ANY
    symptoms: _Patterns = _ANY  # every wrong element must have one of these
    max_rrmse: Ceiling | None = None
    max_wrong: Annotated[float, Field(gt=0, le=1)] = 1.0  # the share of an output's elements
    reason: str
    _project: Project = PrivateAttr(default_factory=Project)  # whose entry it is

    def covers(self, result: Result, contract: Contract) -> bool:
        """Says whether the entry is for this kernel, contract, architecture and versions."""
        environment = result.environment
        versions = environment.versions if environment else {}
        architecture = result.emulated or (environment and environment.architecture)
        return (
            identity(result.kernel) == identity(self.kernel)
            and any(_names(pattern, contract, self._project) for pattern in self.contracts)
            and (bool(result.emulated) or not self.only_emulated)
            and _matches(architecture or "cpu", self.architectures)
            and all(
                name in versions and _matches(versions[name], each) for name, each in self.versions.items()
            )
        )

    def describes(self, case: CaseResult, finding: Finding) -> bool:
        """Says whether this finding is the failure on record, and no worse."""
        return (
            _matches(case.id, self.cases)
            and _matches(finding.check, self.checks)
            and _matches(finding.message, self.messages)
            and all(_matches(each, self.symptoms) for each in finding.symptoms)
            and (self.max_rrmse is None or case.implementation.get("rrmse", 0) <= self.max_rrmse)
            and (not finding.symptoms or _wrong_share(case, finding) <= self.max_wrong)
        )


class _KnownFailuresFile(TomlTable):
    failure: list[KnownFailure] = Field(default_factory=list)


def recorded_failures() -> list[KnownFailure]:
    """Gives the known failures of the built-in kernels and of the current project."""
    return _shipped() + failures_of(current_project())


def failures_of(project: Project) -> list[KnownFailure]:
    if project.file is None:
        return []
    failures, root = [], project.file.parent
    for i, entry in enumerate(project.known_failures):
        failure = validate(KnownFailure, entry, project.file, f"tool.kernelproof.known_failures[{i}]")
        with project.blamed(f"known_failures[{i}].kernel"):
            check_name(failure.kernel, root)
        with project.blamed(f"known_failures[{i}].contracts"):
            contracts = [_spelt_out(each, project) for each in failure.contracts]
        failure = failure.model_copy(update={"kernel": rebase(failure.kernel, root), "contracts": contracts})
        failure._project = project
        failures.append(failure)
    return failures


@cache
def _shipped() -> list[KnownFailure]:
    return validate(_KnownFailuresFile, read_toml(_FILE), _FILE).failure


def mark_known(result: Result, contract: Contract, failures: list[KnownFailure]) -> list[KnownFailure]:
    """Marks each failed case whose findings are all on record.

    Returns the entries that are mended: their cases ran, and passed or failed only as other entries say.
    """
    entries = [each for each in failures if each.covers(result, contract)]
    shown: list[KnownFailure] = []
    for case in (each for each in result.cases if each.verdict == "fail"):
        fitting = [[each for each in entries if each.describes(case, finding)] for finding in case.findings]
        shown += [each for each in entries if each not in shown and any(each in some for some in fitting)]
        if all(fitting):
            case.known, case.reason = True, "; ".join(dict.fromkeys(some[0].reason for some in fitting))
    mended = []
    for entry in (each for each in entries if each not in shown):
        ran = [case for case in result.cases if case.verdict != "skipped" and _matches(case.id, entry.cases)]
        if ran and all(case.verdict == "pass" or case.known for case in ran):
            mended.append(entry)
    return mended


def _wrong_share(case: CaseResult, finding: Finding) -> float:
    """Gives the finding's wrong elements as a share of the first output that has any."""
    return min((finding.figure or 0) / math.prod(case.wrong.shape), 1.0) if case.wrong else 1.0


def _spelt_out(name: str, project: Project) -> str:
    """Turns a short name into the path of the contract that the project declares by it."""
    if name in builtin_names() or _is_path(name) or name in operations_in(project.operations):
        return name
    declared = {each for contracts in project.kernels.values() for each in contracts if _is_path(each)}
    places = {_place(each, project) for each in declared if Path(each.rpartition(":")[2]).stem == name}
    if len(places) > 1:
        raise InputError(f"{name!r} may mean {' or '.join(sorted(places))}; give its path")
    return places.pop() if places else name


def _names(pattern: str, contract: Contract, project: Project) -> bool:
    """Says whether one of an entry's `contracts` stands for this contract."""
    is_own = pattern in operations_in(project.operations)
    if not is_own and any(fnmatchcase(name, pattern) for name in contract.lineage):
        return True
    if project.file is None:
        return False
    place = _place(contract.source, project, contract.operation.name)
    if _is_path(pattern):
        folder = project.file.parent
        wanted = _place(os.path.join(folder, os.path.expanduser(pattern)), project, contract.operation.name)
        if place == wanted:
            return True
        # The wildcards of a path do not reach into the folders above the project.
        return fnmatchcase(
            os.path.relpath(place, folder.resolve()), os.path.relpath(wanted, folder.resolve())
        )
    if is_own:
        return place == _place(pattern, project)
    if pattern in builtin_names() and place not in _declared_places(project):
        return False
    return fnmatchcase(Path(place.rpartition(":")[2]).stem, pattern)


def _declared_places(project: Project) -> set[str]:
    return {_place(each, project) for contracts in project.kernels.values() for each in contracts}


def _place(source: str, project: Project, operation: str = "") -> str:
    """Gives the real path of a contract's file, followed by the operation's name if that is a Python file."""
    if means_builtin(source, project.operations):
        return source
    if not _is_path(source) and (own := operations_in(project.operations).get(source)):
        source = f"{own.path}:{source}"
    if parts := python_file_of(source):
        file, name = parts
        return f"{os.path.realpath(os.path.expanduser(file))}:{name or operation}"
    return os.path.realpath(os.path.expanduser(source))


def _is_path(name: str) -> bool:
    return "/" in name or "." in name


def _matches(text: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)

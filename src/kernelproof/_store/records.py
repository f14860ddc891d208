"""The rows of a store as plain data. schema.sql says what each field means."""

import json
from dataclasses import dataclass, field
from typing import Any

from kernelproof._model.environment import Environment
from kernelproof._model.result import CaseResult, Finding, WrongMap
from kernelproof.fixtures._units import Unit


@dataclass(frozen=True)
class Run:
    id: str
    campaign: str
    command: str
    settings: dict[str, Any] = field(default_factory=dict)
    named: dict[str, list[str]] = field(default_factory=lambda: {"contracts": [], "kernels": []})
    notices: list[str] = field(default_factory=list)
    # The store fills in the rest.
    number: int = 0
    started: str = ""
    ended: str | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class BankRecord:
    name: str
    origin: str
    fingerprint: str


@dataclass(frozen=True)
class Pair:
    """A row of `results`: one kernel on one contract, without its cases."""

    contract: str
    kernel: str
    contract_source: str
    kernel_source: str
    contract_place: str
    kernel_place: str
    contract_hash: str
    kernel_hashes: dict[str, str]
    environment: Environment | None = None
    reason: str | None = None
    # The store fills in the rest.
    number: int = 0
    track: int = 0
    diagnosis: str | None = None
    status: str = "skipped"
    pending: int = 0
    passed: int = 0
    failed: int = 0
    errors: int = 0
    skipped: int = 0
    known: int = 0
    interpreted: int = 0

    @property
    def places(self) -> tuple[str, str]:
        return self.contract_place, self.kernel_place


@dataclass(frozen=True)
class PlannedCase:
    result: int  # a pair's number
    id: str
    bank: str | None = None  # its name
    unit: Unit | None = None  # given when it is planned, and not read back
    stand_in: bool = False
    retry: bool = False
    number: int = 0  # the store fills it in


@dataclass(frozen=True)
class EndedCase:
    """A planned case with what came of it."""

    planned: PlannedCase
    case: CaseResult | None  # None: it was not wanted after all
    environment: Environment | None = None
    dtype: str | None = None
    limits: dict[str, dict[str, float]] = field(default_factory=dict)  # by kind of figure, then its name
    trace: dict[str, Any] = field(default_factory=dict)


def case_from(content: str) -> CaseResult:
    """Decodes a row of `details.content`."""
    fields = json.loads(content)
    findings = [Finding(**each) for each in fields.pop("findings")]
    wrong = fields.pop("wrong")
    fields.setdefault("waived", fields["verdict"] == "skipped")  # no skip counted when it was stored
    return CaseResult(**fields, findings=findings, wrong=wrong and WrongMap(**wrong))


def environment_from(content: str | None) -> Environment | None:
    """Decodes a row of `environments.content`."""
    return Environment(**json.loads(content)) if content else None

"""Results, as plain data. Their field names are those of the JSON."""

from dataclasses import dataclass, field
from typing import Literal

from .environment import EMULATED, Environment

Verdict = Literal["pass", "fail", "error", "skipped"]
FAILING = ("fail", "error")  # the verdicts, and the statuses, that give the exit status 1
RECORDED = "recorded calls in "  # with their folder, it stands for the bank of a result
SWITCHED = "scale_rule"  # the check that fails where a kernel does not keep to one scale rule
WRONG_IF_UNDECLARED = "it is wrong at some sizes of"  # begins the reason for a case that the sweep waives
VALUE_CHECKS = ("envelope", "byte_identical", "code_distance")  # whose figure counts wrong elements
# Figures of which less is worse. Of the others, more is.
LESS_IS_WORSE = ("cosine", "snr_db", "pinned")


@dataclass(frozen=True)
class Finding:
    """One reason that a case does not pass."""

    check: str
    message: str
    figure: float | None = None
    limit: float | None = None
    symptoms: list[str] = field(default_factory=list)  # each kind of wrong element, as `scale: nan for zero`


@dataclass(frozen=True)
class WrongMap:
    """Where one output is wrong, on a coarse grid. Columns are its last axis, and rows all the others."""

    output: str
    axes: list[str]
    shape: list[int]
    cell: list[int]  # the rows and columns that a cell spans; the last cells may span fewer
    counts: list[list[int]]  # of wrong elements in each cell


@dataclass
class CaseResult:
    id: str
    verdict: Verdict
    source: str  # a bank's kind, or `probe`
    weights: str | None = None
    activations: str | None = None
    known: bool = False
    waived: bool = False  # it was skipped, and yet leaves nothing unchecked that was asked for
    reason: str | None = None  # of a skip or a known failure
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    implementation: dict[str, float] = field(default_factory=dict)
    quantization: dict[str, float] = field(default_factory=dict)
    envelope: dict[str, float] = field(default_factory=dict)
    interpreted: bool = False  # only a stored case of version 1 can have run in Triton's interpreter
    emulated: str | None = None  # the architecture whose machine code ran on the CPU
    unpinned: list[str] = field(default_factory=list)  # instructions whose rounding no hardware evidence pins
    repeat: str = ""
    wrong: WrongMap | None = None  # of the first output that has wrong elements
    scale_rules: list[str] = field(default_factory=list)  # those under which its outputs are right
    broken_rule: str | None = None  # one that earlier cases followed, if it fails by following another
    probe: str = ""  # the probe's name, or else the kind of case, such as `bank`
    shape: dict[str, int | str | list[int]] = field(default_factory=dict)  # of a call, each tensor's
    limits: dict[str, dict[str, float]] = field(default_factory=dict)  # that bound it, by kind and figure
    clues: dict[str, str] | None = None  # by kind: what its wrong elements share, once it is diagnosed
    explanations: dict[str, int] | None = (
        None  # the faults that give its wrong values; a low rank is likelier
    )
    searched: bool = False  # those were sought beyond the catalogue


@dataclass(frozen=True)
class Worst:
    value: float
    case: str


@dataclass
class Result:
    """One kernel on one contract."""

    contract: str
    kernel: str
    contract_hash: str
    bank: str
    seed: int
    environment: Environment | None = None
    reason: str | None = None  # why nothing ran
    diagnosis: str | None = None  # the known fault that gives the same wrong outputs
    cases: list[CaseResult] = field(default_factory=list)
    advice: str | None = None  # the lines to add to the contract, if only a convention keeps it from passing

    @property
    def unchecked(self) -> str | None:
        """Says why something that was asked for was not checked. Every skip counts, unless it is waived."""
        if self.reason:
            return self.reason
        skips = [case for case in self.cases if case.verdict == "skipped"]
        some_ran = len(skips) < len(self.cases)
        reasons = [case.reason or "a case was skipped" for case in skips if not (some_ran and case.waived)]
        return "; ".join(dict.fromkeys(reasons)) or (None if some_ran else "no case ran")

    @property
    def verdict(self) -> Verdict:
        """Gives the verdict, which is never a pass while anything is unchecked."""
        if not self.reason and self.count("fail", "error"):
            return "fail" if self.count("fail") else "error"
        return "skipped" if self.unchecked else "pass"

    @property
    def known(self) -> bool:
        """Says whether it fails, and every failure is a known one."""
        return self.verdict == "fail" and all(case.known for case in self.cases if case.findings)

    @property
    def status(self) -> str:
        """Gives the verdict, with `known` in place of a `fail` that does not count for the exit status."""
        if self.known:
            return "skipped" if self.unchecked else "known"
        return self.verdict

    @property
    def ran_on(self) -> Literal["emulator", "hardware", "interpreter"] | None:
        ran = [case for case in self.cases if case.verdict != "skipped"]
        if self.reason or not ran:
            return None
        if self.emulated or (self.environment and self.environment.device in EMULATED):
            return "emulator"
        return "interpreter" if any(case.interpreted for case in ran) else "hardware"

    @property
    def place(self) -> str:
        """Says where its cases ran, in a word or two."""
        if self.emulated:
            return f"{'partly ' * bool(self.passed_without_launch)}emulated {self.emulated}"
        if self.ran_on == "interpreter":
            return "interpreter"
        device = self.environment.device if self.environment else ""
        return f"emulated {device}" if device in EMULATED else device

    @property
    def emulated(self) -> str | None:
        return next((case.emulated for case in self.cases if case.emulated), None)

    @property
    def passed_without_launch(self) -> int:
        """Counts the cases that passed with no machine code, as through a wrapper's fallback to torch."""
        return sum(
            case.verdict == "pass" and not case.emulated and case.probe != "refusal" for case in self.cases
        )

    @property
    def is_wrong_if_undeclared(self) -> bool:
        """Says whether it gave wrong values at swept sizes that its contract does not require."""
        return any((case.reason or "").startswith(WRONG_IF_UNDECLARED) for case in self.cases)

    @property
    def unpinned(self) -> list[str]:
        return sorted({name for case in self.cases for name in case.unpinned})

    @property
    def scale_rules(self) -> list[str]:
        """Gives the scale rules that every passing case fits, where the operation has some."""
        fitting = [case.scale_rules for case in self.cases if case.verdict == "pass" and case.scale_rules]
        return [rule for rule in fitting[0] if all(rule in each for each in fitting)] if fitting else []

    def count(self, *verdicts: Verdict) -> int:
        return sum(case.verdict in verdicts for case in self.cases)

    def worst(self, kind: Literal["implementation", "quantization", "envelope"]) -> dict[str, Worst]:
        """Gives each figure's worst over the bank cases, which thresholds bind. NaN is worst of all."""
        found: dict[str, list[Worst]] = {}
        for case in self.cases:
            for name, value in getattr(case, kind).items() if case.source != "probe" else ():
                found.setdefault(name, []).append(Worst(value, case.id))
        return {name: max(each, key=lambda w: badness(name, w.value)) for name, each in found.items()}


def badness(name: str, value: float) -> tuple[bool, float]:
    """Orders the values of a figure from best to worst."""
    return value != value, -value if name in LESS_IS_WORSE else value

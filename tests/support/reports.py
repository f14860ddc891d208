"""Stores with made-up nights, written by the store's own writer, and reports on them."""

import math
import signal
import sys
from dataclasses import dataclass, field, replace

from kernelproof._cli import main
from kernelproof._model.environment import Environment
from kernelproof._model.result import CaseResult, Finding, WrongMap
from kernelproof._reporting.gather import gather
from kernelproof._store import failures
from kernelproof._store.records import BankRecord, EndedCase, Pair, PlannedCase, Run
from kernelproof._store.writer import open_writer
from kernelproof.fixtures._units import Unit

LIMIT = 5e-4
LIMITS = {
    "implementation": {"rrmse": LIMIT, "cosine": 0.99999, "snr_db": 66.0},
    "quantization": {"rrmse": 0.03},
}
MACHINE = Environment("cuda:0", "Test GPU", "sm_90", {"torch": "2.11.0", "triton": "3.6.0"})
RANKS = [Unit("kda", f"layer {i}, rank {r}", i, r, f"rank {r}") for i in range(93) for r in range(8)]
_PARTS = [f"mlp.{each}_proj" for each in ("down", "gate", "up")] + [f"self_attn.{e}_proj" for e in "koqv"]
MATRICES = [Unit.named("matrix", f"model.layers.{i}.{part}.weight") for i in range(30) for part in _PARTS]
HOSTILE = (
    '"><script>alert(1)</script><img src=x> a|b\\|c @team #1 [red](x) **b** `c` ]]> &lt; {{7}} $x$ :smile:'
    " www.a.invalid\n# h\n```\r\x00\x1b[2J\x9b\u2028\u202e\uffff\udc80é😀"
)
SUFFIXES = {"json": "json", "html": "html", "junit": "xml", "markdown": "md"}


@dataclass
class Case:
    at: int | str  # a unit's position, or a probe's name
    verdict: str | None = "pass"  # None: not yet run
    error: float = 1e-4
    format_error: float = 0.026
    message: str = "3 of 128 elements are outside the envelope"
    known: bool = False
    emulated: str | None = None
    unpinned: list[str] = field(default_factory=list)
    interpreted: bool = False

    @property
    def id(self):
        return f"bank-{self.at:02d}-m1-seed0" if isinstance(self.at, int) else f"probe-{self.at}-m1-seed0"

    def result(self):
        is_probe = isinstance(self.at, str)
        result = CaseResult(self.id, self.verdict, "probe" if is_probe else "native", known=self.known)
        result.emulated, result.unpinned, result.interpreted = self.emulated, self.unpinned, self.interpreted
        result.waived, result.probe = self.verdict == "skipped", self.at if is_probe else ""
        result.repeat = f"kernelproof check gemm --kernel mine --case {self.id}"
        result.reason = self.message if self.known or self.verdict == "skipped" else None
        if self.verdict in ("fail", "error"):
            result.findings = [Finding("envelope" if self.verdict == "fail" else "raised", self.message)]
        if self.verdict == "fail":
            counts = [[0] * 29 + [1, 3, 4], [0] * 30 + [2, 4]]
            result.wrong = WrongMap("out", ["row", "column"], [2, 128], [1, 4], counts)
        if self.verdict in ("pass", "fail"):
            result.implementation = _figures(self.error)
            result.quantization = {} if is_probe else _figures(self.format_error)
        return result


@dataclass
class Outcome:
    """One kernel on one contract."""

    cases: list[Case] = field(default_factory=lambda: [Case(0), Case("edges")])
    contract: str = "gemm"
    kernel: str = "mine"
    reason: str | None = None
    diagnosis: str | None = None
    contract_hash: str = "c0ffee"
    source_hash: str = "beef"
    units: list[Unit] = field(default_factory=lambda: MATRICES)
    limits: dict = field(default_factory=lambda: LIMITS)
    machine: Environment | None = None


def night(store, run_id, *outcomes, campaign="nightly", finished=True, machine=MACHINE, bank="model", **run):
    with open_writer(store) as writer, writer.transaction():
        pairs = [
            Pair(*(o.contract, o.kernel) * 3, o.contract_hash, {"mine.py": o.source_hash}) for o in outcomes
        ]
        pairs = [
            replace(p, environment=machine, reason=o.reason) for p, o in zip(pairs, outcomes, strict=True)
        ]
        record = BankRecord(bank, bank, run.pop("fingerprint", "1"))
        command = f"kernelproof campaign {campaign} --run-id {run_id}"
        begun = writer.begin(Run(run_id, campaign, command, **run), [record], pairs)
        for units in {id(outcome.units): outcome.units for outcome in outcomes}.values():
            writer.add_units(begun, bank, units)
        for pair, outcome in zip(writer.pairs(begun), outcomes, strict=True):
            plans = [
                PlannedCase(
                    pair.number,
                    case.id,
                    *(() if isinstance(case.at, str) else (bank, outcome.units[case.at])),
                )
                for case in outcome.cases
            ]
            failed = {(each.id, each.bank) for each in failures.retries(writer, begun, pair)}
            writer.plan(begun, [replace(plan, retry=(plan.id, plan.bank) in failed) for plan in plans])
            rows = writer.query("SELECT number FROM cases WHERE result = ? ORDER BY number", pair.number)
            ended = [
                EndedCase(
                    replace(plan, number=n), case.result(), outcome.machine or machine, None, outcome.limits
                )
                for plan, (n,), case in zip(plans, rows.fetchall(), outcome.cases, strict=True)
                if case.verdict
            ]
            writer.save(begun, ended, 1.0)
            writer.conclude(pair, outcome.reason, outcome.diagnosis)
        if finished:
            writer.finish(begun)


def changes(store, run_id=None):
    return [(change.kind, change.subject, change.message) for change in gather(store, run_id).changes]


def kinds(store, run_id=None):
    return [kind for kind, _, _ in changes(store, run_id)]


def command(*arguments):
    """The exit status of `kernelproof report`, in this process."""
    before, sys.argv = sys.argv, ["kernelproof", "report", *map(str, arguments)]
    handler = signal.getsignal(signal.SIGTERM)
    try:
        main()
    except SystemExit as end:
        return end.code
    finally:
        sys.argv = before
        signal.signal(signal.SIGTERM, handler)


def output_options(folder):
    return [word for name, suffix in SUFFIXES.items() for word in (f"--{name}", folder / f"report.{suffix}")]


def all_formats(store, *arguments):
    """The exit status, and the text of each format."""
    status = command("--store", store, *output_options(store.parent), *arguments)
    return status, {
        name: (store.parent / f"report.{end}").read_text("utf-8") for name, end in SUFFIXES.items()
    }


def _figures(error):
    snr = -20 * math.log10(error) if error else math.inf
    return {"rrmse": error, "nmse": error**2, "cosine": 1 - error**2 / 2, "snr_db": snr}

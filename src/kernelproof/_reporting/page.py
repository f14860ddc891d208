"""One HTML page, with no script and nothing to fetch."""

from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from . import drawings, text, wording
from .history import leading
from .model import KINDS, Report, ReportEntry

_OPEN_RESULTS = 12
_FAILED_CASES = 800  # are drawn in all, but at least a few for each result


def render(report: Report) -> str:
    folder = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(
        loader=folder,
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"text": text, "wording": wording, "drawings": drawings, "leading": leading}
    environment.filters["prose"] = _prose
    entries, urgent = _ordered(report)
    failing = [entry for entry in entries if entry.failing]
    room = len(entries) if len(entries) <= _OPEN_RESULTS + 4 else _OPEN_RESULTS
    planned = {entry.key: i for i, entry in enumerate(report.entries)}
    contracts = [entry.pair.contract for entry in entries]
    groups = groupby(wording.findings(report), lambda change: change.kind)
    return environment.get_template("page.html").render(
        report=report,
        anchors={key: f"result-{i}" for key, i in planned.items()},
        groups=[(KINDS[kind][1], list(changes)) for kind, changes in groups],
        failing=failing,
        most_cases=max(_FAILED_CASES // max(len(failing), 1), 5),
        shown=entries[:room],
        folded=sorted(entries[room:], key=lambda entry: (not entry.failing, planned[entry.key])),
        more_urgent=urgent > room,
        maps=sorted(report.maps, key=lambda each: (not each.failed, contracts.index(each.contract))),
        names={run.number: text.clipped(run.id, 40) for run in report.history},
    )


def _ordered(report: Report) -> tuple[list[ReportEntry], int]:
    """Gives the urgent results and then the nearest to their limits, and how many are urgent."""
    noted = {(each.contract, each.kernel) for each in report.changes if KINDS[each.kind][1] != "plain"}
    urgent = [entry for entry in report.by_urgency() if entry.failing or entry.key in noted]
    calm = [entry for entry in report.entries if not entry.failing and entry.key not in noted]
    calm.sort(key=lambda e: -max((s.used for s in e.series if s.kind == "implementation"), default=-1))
    return urgent + calm, len(urgent)


def _prose(message: str) -> Markup:
    """Marks up what a message has in backticks as code. Formatting and joining escape every piece."""
    pieces = enumerate(text.CODE.split(text.visible(message)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if i % 2 else piece for i, piece in pieces)


def _shown(value: Any) -> Any:
    """Makes a value visible. Every value on the page passes here before it is escaped."""
    return value if isinstance(value, Markup) else text.visible(str(value))

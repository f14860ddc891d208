"""One HTML page, with no script and nothing to fetch."""

from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from . import drawings, text, wording
from .history import leading
from .model import KINDS, Report

_OPEN_RESULTS = 12
_OPEN_MAPS = 2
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
    entries = report.by_urgency()
    failing = [entry for entry in entries if entry.failing]
    troubled = {
        (change.contract, change.kernel) for change in report.changes if KINDS[change.kind][1] != "plain"
    }
    urgent = [entry for entry in entries if entry.failing or entry.key in troubled]
    calm = [entry for entry in entries if not entry.failing and entry.key not in troubled]
    room = max(_OPEN_RESULTS - len(urgent), 0)
    if len(calm) > room + 4:
        calm.sort(key=lambda e: -max((s.used for s in e.series if s.kind == "implementation"), default=-1))
    else:
        room = len(calm)
    planned = {entry.key: i for i, entry in enumerate(report.entries)}
    contracts = list(dict.fromkeys(entry.pair.contract for entry in urgent + calm))
    return environment.get_template("page.html").render(
        report=report,
        anchors={key: f"result-{i}" for key, i in planned.items()},
        groups=[
            (KINDS[kind][1], list(its)) for kind, its in groupby(wording.findings(report), lambda c: c.kind)
        ],
        failing=failing,
        most_cases=max(_FAILED_CASES // max(len(failing), 1), 5),
        shown=urgent + calm[:room],
        folded=sorted(calm[room:], key=lambda entry: planned[entry.key]),
        maps=sorted(report.maps, key=lambda each: (not each.failed, contracts.index(each.contract))),
        open_maps=_OPEN_MAPS,
        names={run.number: text.clipped(run.id, 40) for run in report.history},
    )


def _shown(value: Any) -> Any:
    """Every value on the page passes here before it is escaped."""
    return value if isinstance(value, Markup) else text.visible(str(value))

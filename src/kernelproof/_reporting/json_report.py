"""The JSON of `check`, with the run's state, what has not run, and what changed."""

import json
import re
from dataclasses import asdict
from typing import Any

from kernelproof._results.json_report import to_json
from kernelproof._store.records import Run

from . import wording
from .model import Report


def render(report: Report) -> str:
    content = json.loads(to_json([entry.result for entry in report.entries], report.notices))
    for entry, result in zip(report.entries, content["results"], strict=True):
        result["pending"] = entry.pair.pending
        if entry.status == "unfinished":
            result |= {"verdict": "skipped", "reason": entry.reason}
    counts = report.counts()
    head = {
        "format": content["format"],
        "verdict": report.verdict,
        "summary": " ".join(
            filter(None, (f"{wording.headline(report)}.", wording.caveat(report), wording.tally(report)))
        ),
        "run": _run(report.run) | {"finished": report.finished},
        "counts": {each: counts[each] for each in ("pass", "fail", "error", "skipped")}
        | {"pending": report.pending},
        "earlier": report.earlier and _run(report.earlier),
        "changes": [asdict(change) for change in report.changes],
        "coverage": [
            {
                key: getattr(each, key)
                for key in ("contract", "bank", "family", "units", "passed_over", "covered", "now")
            }
            for each in report.maps
        ],
    }
    text = json.dumps(head | content, indent=1, allow_nan=False, ensure_ascii=False)
    # Many parsers refuse half a surrogate pair even as an escape, so it is spelt out, as in the store.
    text = re.sub(r"[\ud800-\udfff]", lambda found: f"\\\\u{ord(found[0]):04x}", text)
    return re.sub(r"[^\x00-\x7e]+", lambda found: json.dumps(found[0])[1:-1], text) + "\n"


def _run(run: Run) -> dict[str, Any]:
    fields = {key: getattr(run, key) for key in ("id", "campaign", "started", "ended", "seconds", "command")}
    return fields | {"finished": run.ended is not None}

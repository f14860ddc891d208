"""A comparison for a person, and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from .gate import PairedResult

FORMAT = 1
_SHOWN_DOCUMENTS = 20


def to_json(result: PairedResult) -> str:
    return json.dumps({"format": FORMAT} | asdict(result), indent=1, allow_nan=False) + "\n"


def headline(result: PairedResult) -> str:
    doubt = "" if result.conclusive or result.verdict == "invalid-control" else " (inconclusive)"
    return f"{result.verdict}{doubt}: {result.reason}."


def figures(result: PairedResult) -> Iterator[str]:
    yield f"Filter {result.filter}, metric {result.metric}"
    for role, score in (("control", result.control), ("candidate", result.candidate)):
        if score:
            right = f"{score.correct} of {score.documents} ({score.accuracy:.2%})"
            yield f"{role:<11}{right}, {score.invalid} invalid: {score.file}"
    if result.interval is None or result.difference is None:
        return
    yield (
        f"Of {result.pairs} pairs: wins {result.wins}, losses {result.losses}, "
        f"changed answers {result.changed_answers}"
    )
    yield f"Exact two-sided McNemar p = {result.p_value:.4g}"
    low, high = (100 * end for end in result.interval)
    level = 100 * (1 - result.limits["alpha"])
    yield f"Difference {100 * result.difference:+.2f} points, {level:g}% interval {low:+.2f} to {high:+.2f}"
    if lost := result.lost:
        more = ", ..." if len(lost) > _SHOWN_DOCUMENTS else ""
        yield f"Lost documents: {', '.join(map(str, lost[:_SHOWN_DOCUMENTS]))}{more}"

"""One run's documents under one filter and one metric, and their pairing with another run's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelproof._errors import InputError

from .rows import PROMPT, LogRow, read_rows

_USUAL_FILTERS = ("strict-match", "strict_match")
_USUAL_METRICS = ("exact_match", "acc")
# lm-eval writes NumPy's booleans, narrow integers and narrow floats as strings.
_OUTCOMES = dict.fromkeys(("1", "1.0", "True"), True) | dict.fromkeys(("0", "0.0", "False"), False)


@dataclass(frozen=True)
class Log:
    path: Path
    filter: str
    metric: str
    other_filters: list[str]
    other_metrics: list[str]
    rows: dict[int, LogRow]
    correct: dict[int, bool]


def read_log(path: Path, filter_name: str | None, metric: str | None) -> Log:
    everything = read_rows(path)
    filters = sorted({row.filter for row in everything})
    filter_name = _choose(path, "filter", filter_name, filters, _USUAL_FILTERS)
    rows: dict[int, LogRow] = {}
    for row in everything:
        if row.filter == filter_name and rows.setdefault(row.doc_id, row) is not row:
            raise InputError(
                f"{path}: document {row.doc_id} is repeated under the filter {filter_name!r}, on lines "
                f"{rows[row.doc_id].line} and {row.line}; a file must hold one run of one task"
            )
    if lost := sorted({row.doc_id for row in everything} - set(rows)):
        raise InputError(
            f"{path}: {_documents(lost)} missing under the filter {filter_name!r} but not another"
        )
    metrics = sorted({name for row in rows.values() for name in row.metrics})
    metric = _choose(path, "metric", metric, metrics, _USUAL_METRICS)
    correct = {doc_id: _outcome(path, row, metric) for doc_id, row in rows.items()}
    filters.remove(filter_name)
    metrics.remove(metric)
    return Log(path, filter_name, metric, filters, metrics, rows, correct)


def check_same_documents(control: Log, candidate: Log) -> None:
    for one, other in ((control, candidate), (candidate, control)):
        if missing := sorted(set(one.rows) - set(other.rows)):
            raise InputError(
                f"{_documents(missing)} missing from {other.path}, which has {len(other.rows)} "
                f"where {one.path} has {len(one.rows)}"
            )
    for doc_id, row in sorted(control.rows.items()):
        twin = candidate.rows[doc_id]
        if key := first_difference(row.document, twin.document):
            raise InputError(
                f"document {doc_id} is different in the two runs: its {key} on line {row.line} of "
                f"{control.path} is not that on line {twin.line} of {candidate.path}"
            )
        for key in ("doc", "target"):
            ours, theirs = (each.document.keys() & {key, f"{key}_hash"} for each in (row, twin))
            if (ours or theirs) and not ours & theirs:
                raise InputError(
                    f"document {doc_id} cannot be compared: line {row.line} of {control.path} and line "
                    f"{twin.line} of {candidate.path} do not both have {' or '.join(sorted(ours | theirs))}"
                )


def check_has_prompts(log: Log) -> None:
    for row in log.rows.values():
        if missing := [key for key in PROMPT if key not in row.prompt]:
            raise InputError(
                f"{log.path}: line {row.line}: document {row.doc_id} has no {' or '.join(missing)} "
                "to compare, and the limits have same_prompts = true"
            )


def first_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    """Gives the first key that both have, with different values."""
    return next((key for key, value in one.items() if other.get(key, value) != value), None)


def _choose(path: Path, kind: str, asked: str | None, present: list[str], usual: tuple[str, ...]) -> str:
    wanted = [*usual, *(present if len(present) == 1 else [])] if asked is None else [asked]
    for name in wanted:
        if name in present:
            return name
    listed = ", ".join(f"{name!r:.60}" for name in present[:12]) or "none"
    if asked is None and present:
        raise InputError(f"{path} has the {kind}s {listed}; choose one with --{kind}")
    raise InputError(f"{path} has no {kind} {asked or usual[0]!r}; it has {listed}")


def _outcome(path: Path, row: LogRow, metric: str) -> bool:
    where = f"{path}: line {row.line}: document {row.doc_id}"
    if metric not in row.metrics:
        raise InputError(f"{where} has no value for the metric {metric!r}")
    if (outcome := _OUTCOMES.get(str(row.metrics[metric]))) is None:
        raise InputError(
            f"{where} has {metric!r} = {row.metrics[metric]!r:.60}; the test needs a metric that is "
            "0 or 1 for each document, which --metric chooses"
        )
    return outcome


def _documents(ids: list[int]) -> str:
    if len(ids) == 1:
        return f"document {ids[0]} is"
    return f"{len(ids)} documents ({', '.join(map(str, ids[:5]))}{', ...' * (len(ids) > 5)}) are"

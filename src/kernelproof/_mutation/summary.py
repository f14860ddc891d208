"""The catalogue's reports as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from .catalogue import CatalogueReport


def lines(report: CatalogueReport) -> Iterator[str]:
    """Yields which check caught which mutant, and then whatever is wrong."""
    yield f"{report.contract} on {report.device}"
    caught = [each for each in report.mutants if each.outcome == "caught"]
    name_width = max((len(each.name) for each in caught), default=0)
    for each in caught:
        yield f"  caught  {each.kind:9}  {each.name:{name_width}}  by {each.check} on {each.case}"
    if report.not_applicable:
        yield f"  no fault at this contract's shapes: {'; '.join(report.not_applicable)}"
    yield from problems(report)
    yield f"  {score([report])}"


def problems(report: CatalogueReport) -> Iterator[str]:
    for each in report.problems:
        detail = f": {each.check} on {each.case}: {each.message}" if each.check else ""
        yield f"  {each.outcome.upper()}  {each.kind}  {each.name}{detail}"
    for key in report.idle_thresholds:
        yield f"  CANNOT FAIL  {key} passes a result of all zeros"


def score(reports: list[CatalogueReport]) -> str:
    mutants = [each for report in reports for each in report.mutants]
    sound = [each for report in reports for each in report.sound]
    return (
        f"{sum(each.outcome == 'caught' for each in mutants)} of {len(mutants)} mutants caught "
        f"({sum(each.by_thresholds for each in mutants)} by the thresholds alone); "
        f"{sum(each.outcome == 'false-alarm' for each in sound)} false alarms on {len(sound)} sound variants"
    )


def as_data(report: CatalogueReport) -> dict[str, Any]:
    return asdict(report) | {
        "verdict": "pass" if report.holds else "fail",
        "survivors": [each.name for each in report.problems if each.kind != "sound"],
        "false_alarms": [each.name for each in report.problems if each.kind == "sound"],
    }

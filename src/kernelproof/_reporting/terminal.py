"""A few lines for a person at a terminal."""

from kernelproof._results.terminal import say

from . import wording
from .model import KINDS, Report
from .text import clipped, one_line

_STYLES = {"bad": "bold red", "warn": "yellow", "good": "green", "plain": ""}
_MOST_LINES = 12


def show_verdict(report: Report, stderr: bool = False) -> None:
    style = "green" if report.verdict == "pass" else "bold red"
    say(one_line(f"{wording.headline(report)}. {wording.tally(report)}"), style, stderr=stderr)
    if caveat := wording.caveat(report):
        say(one_line(caveat), style, stderr=stderr)


def show(report: Report) -> None:
    show_verdict(report)
    findings = wording.findings(report)
    for change in findings[:_MOST_LINES]:
        text = ": ".join(filter(None, (change.label, change.subject, clipped(change.message, 400))))
        say(f"  {one_line(text)}", _STYLES[KINDS[change.kind][1]])
    if len(findings) > _MOST_LINES:
        say(f"  and {len(findings) - _MOST_LINES} more, which --html shows")
    lines = [wording.since(report), wording.about(report)]
    lines.append(f"On {wording.machine(report)}. Weights: {wording.weights(report)}.")
    lines += [f"Note: {notice}" for notice in report.notices]
    if first := next((entry for entry in report.by_urgency() if entry.failing), None):
        lines.append(f"To repeat the first failure: {first.failures()[0].repeat}")
    if not report.finished:
        lines.append(f"To resume it: {report.run.command}")
    for line in lines:
        say(one_line(line))

"""JUnit XML: a suite for each result, a test for each case, and one test for the run as a whole."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kernelproof._model.result import CaseResult
from kernelproof._results.terminal import case_lines, diagnosis_lines

from . import wording
from .model import Report, ReportEntry
from .text import clipped, counted, one_line, visible

_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error"}
_MOST_IN_A_LINE = 20_000


def render(report: Report) -> str:
    root = Element("testsuites", name="kernelproof", time=f"{report.run.seconds:.3f}")
    whole = _suite(root, f"campaign {report.run.campaign}" if report.run.campaign else report.run.id, report)
    facts = {"run": report.run.id, "hardware": wording.machine(report), "bank": wording.weights(report)}
    facts |= {"commit": "; ".join(report.commits), "command": report.run.command}
    _add_properties(whole, facts | report.versions)
    test = _test(whole, "the run finished, with evidence")
    if caveat := wording.caveat(report):
        if report.finished and not report.lack:
            _mark(test, "skipped", "partial", caveat)
        else:
            _mark(test, "error", "no-evidence" if report.finished else "unfinished", caveat)
    lines = [f"{c.label}: {c.subject} {c.message}" for c in report.changes] + report.notices
    SubElement(whole, "system-out").text = "\n".join(map(one_line, [wording.headline(report), *lines]))
    for entry in report.by_urgency():
        suite = _suite(root, " on ".join(entry.key), report)
        if entry.result.ran_on:
            errors = {
                f"{kind} error": "; ".join(figure.text for figure in wording.figures(entry, kind))
                for kind in ("implementation", "quantization")
            }
            _add_properties(suite, {"ran on": entry.result.place, "shapes": wording.shapes(entry)} | errors)
        _fill(suite, entry)
    for element in (root, *root):
        totals = _TOTALS if element is root else _TOTALS | {"skipped": "skipped"}
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in totals.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _fill(suite: Element, entry: ReportEntry) -> None:
    if entry.status == "skipped":  # what passed in it is no evidence
        _mark(_test(suite, "all cases"), "skipped", "skipped", entry.reason or "")
        return
    diagnosis = [*diagnosis_lines(entry.result), *filter(None, [entry.result.advice])]
    for case in entry.result.cases:
        _judge(_test(suite, case.id), case, diagnosis)
    if not entry.finished:
        text = entry.reason or f"the run is unfinished: {counted(entry.pair.pending, 'case')} to come"
        _mark(_test(suite, "the rest"), "error", "unfinished", text)


def _judge(test: Element, case: CaseResult, diagnosis: list[str]) -> None:
    if case.known:
        _mark(test, "skipped", "known", f"known failure: {case.reason}")
    elif case.verdict == "skipped":
        _mark(test, "skipped", "skipped", case.reason or "")
    elif case.verdict != "pass":
        check, message = next(((f.check, f.message) for f in case.findings), (case.verdict, case.verdict))
        lines = [*case_lines(case), *(f"  {line}" for line in diagnosis)]
        mark = _mark(test, "failure" if case.verdict == "fail" else "error", check, message)
        mark.text = visible("\n".join(clipped(line, _MOST_IN_A_LINE) for line in lines))


def _suite(root: Element, name: str, report: Report) -> Element:
    return SubElement(root, "testsuite", name=one_line(name), timestamp=report.run.started[:19], time="0")


def _add_properties(suite: Element, facts: dict[str, str]) -> None:
    properties = SubElement(suite, "properties")
    for name, value in facts.items():
        if value:
            SubElement(properties, "property", name=one_line(name), value=one_line(value))


def _test(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=one_line(name), time="0")


def _mark(test: Element, tag: str, kind: str, message: str) -> Element:
    mark = SubElement(test, tag, type=one_line(kind), message=one_line(clipped(message, 500)))
    mark.text = visible(clipped(message, _MOST_IN_A_LINE))
    return mark

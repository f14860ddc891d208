"""Markdown for a pull request. Users' text goes in code spans, where nothing is markup or a mention."""

import re
from collections.abc import Iterator

from . import wording
from .model import Report, ReportEntry
from .text import CODE, clipped, counted, listed, one_line, visible

_PLAIN = re.compile(
    r"(?!.*www\.)\(?([a-z0-9]+([-.,'+][a-z0-9]+)*%?|\d\d:\d\d|[→…∞])[),.:;]*", re.IGNORECASE | re.ASCII
)
_WORDS = re.compile(rf"{CODE.pattern}([.,;:]*)|\S+")
_HEAD = (
    "| Contract | Kernel | Verdict | Cases passed | Ran on | Shapes | Wrong elements "
    "| The kernel's error | The format's error |\n|---|---|---|--:|---|---|--:|---|---|"
)


def render(report: Report) -> str:
    """Gives the Markdown. Each part has a budget, so that the whole fits a comment on GitHub."""
    blocks = [f"## kernelproof: {_prose(wording.headline(report))}"]
    if caveat := wording.caveat(report):
        blocks.append(f"**{_prose(caveat)}**")
    changes = [
        f"- **{change.label}**{' ' + _names(change.contract, change.kernel) if change.subject else ''}: "
        + _prose(change.message)
        for change in wording.findings(report)
    ]
    blocks += [_within(changes, 7000), f"{wording.tally(report)} {_prose(wording.since(report))}".rstrip()]
    entries = report.by_urgency()
    if rows := [_row(entry) for entry in entries if entry.ran]:
        blocks += [f"{_HEAD}\n{_within(rows, 32000)}", wording.LEGEND]
    versions = wording.versions(report)
    facts = {"Hardware": wording.machine(report), "Weights": wording.weights(report), "Versions": versions}
    lines = [f"- {_prose(wording.about(report))}", *(f"- {k}: {_prose(v)}" for k, v in facts.items() if v)]
    lines += [f"- Commit: {_prose(commit)}" for commit in report.commits]
    lines += [f"- Command: {_code(report.run.command, 2000)}"] * (not report.run.campaign)
    lines += [f"- Note: {_prose(notice)}" for notice in report.notices]
    lines += [f"- Known: {_prose(line)}" for line in wording.known_failures(report)]
    blocks.append(_within(lines, 6000))
    if failures := ["\n".join(_failure(entry)) for entry in entries if entry.failing]:
        blocks += ["### Failures", _within(failures, 12000)]
    omissions = [
        f"- {each.what} of {_names(listed(each.contracts), each.kernel)}: {_prose(each.reason)}"
        for each in wording.omissions(report)
    ]
    if omissions:
        blocks += ["### What did not run", _within(omissions, 5000)]
    return "\n\n".join(block.strip("\n") for block in blocks if block) + "\n"


def _row(entry: ReportEntry) -> str:
    cells = [
        *map(_code, entry.key),
        f"**{entry.status}**" if entry.failing else entry.label,
        f"{entry.pair.passed} of {len(entry.result.cases) + entry.pair.pending}",
        _prose(entry.result.place) if entry.result.ran_on else "",
        _code(shapes) if (shapes := wording.shapes(entry)) else "",
        f"{wording.wrong_elements(entry):,}",
        *(_figures(entry, kind) for kind in ("implementation", "quantization")),
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _figures(entry: ReportEntry, kind: str) -> str:
    figures = wording.figures(entry, kind)
    return "; ".join(f"**{_prose(each.text)}**" if each.fails else _prose(each.text) for each in figures)


def _failure(entry: ReportEntry) -> Iterator[str]:
    yield f"**{_names(*entry.key)}**: {_prose(wording.failed(entry))}\n"
    yield from (f"{_prose(clue)}\n" for clue in wording.further_clues(entry))
    case = entry.failures()[0]
    lines = [f"{case.verdict} {case.id}"]
    lines += [clipped(f"{finding.check}: {finding.message}", 600) for finding in case.findings[:4]]
    yield _fenced("\n".join([*lines, f"repeat: {case.repeat}"]))
    if entry.result.advice:
        yield _fenced(entry.result.advice)


def _fenced(text: str) -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}text\n{visible(text)}\n{fence}\n"


def _within(lines: list[str], budget: int) -> str:
    kept = []
    for line in lines:
        if len(line) < budget:
            kept.append(line)
            budget -= len(line) + 1
    left = len(lines) - len(kept)
    return "\n".join(kept) + (f"\n\nThe HTML report has {counted(left, 'more item')}." if left else "")


def _names(*names: str | None) -> str:
    return " on ".join(_code(name) for name in names if name)


def _prose(text: str) -> str:
    return " ".join(map(_word, _WORDS.finditer(one_line(clipped(text, 600)))))


def _word(found: re.Match[str]) -> str:
    word, code, stops = found[0], found[1], found[2]
    if code:
        return _code(code) + stops
    if _PLAIN.fullmatch(word):
        return word
    body = word.rstrip(".,;:") or word
    return _code(body) + word[len(body) :]


def _code(text: str, most: int = 200) -> str:
    text = one_line(clipped(text, most))
    ticks = "`" * (_longest_run(text) + 1)
    space = " " if text != text.strip("` ") or not text else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)

"""Markdown for a pull request. Users' text goes in code spans, where nothing is markup or a mention."""

import re
from collections.abc import Iterator

from kernelproof._model.result import Worst

from . import wording
from .model import Entry, Report
from .text import CODE, clipped, counted, figure, listed, one_line, visible

_PLAIN = re.compile(
    r"(?!.*www\.)\(?([a-z0-9]+([-.,'+][a-z0-9]+)*%?|\d\d:\d\d|[→…∞])[),.:;]*", re.IGNORECASE | re.ASCII
)
_WORDS = re.compile(rf"{CODE.pattern}([.,;:]*)|\S+")
_COLUMNS = {
    "Worst RRMSE": ("implementation", "rrmse"),
    "Least cosine": ("implementation", "cosine"),
    "Least SNR": ("implementation", "snr_db"),
    "Format: worst RRMSE": ("quantization", "rrmse"),
    "Format: least cosine": ("quantization", "cosine"),
    "Format: least SNR": ("quantization", "snr_db"),
}


def render(report: Report) -> str:
    """Each part has a budget of characters, so that the whole fits the 65,536 of a comment on GitHub."""
    blocks = [f"## kernelproof: {_prose(wording.headline(report))}"]
    if caveat := wording.caveat(report):
        blocks.append(f"**{_prose(caveat)}**")
    changes = [
        f"- **{change.label}**{' ' + _names(change.contract, change.kernel) if change.subject else ''}: "
        + _prose(change.message)
        for change in wording.findings(report)
    ]
    blocks += [_within(changes, 8000), f"{wording.tally(report)} {_prose(wording.since(report))}"]
    entries = report.by_urgency()
    if rows := [_row(entry) for entry in entries if entry.ran and entry.status != "skipped"]:
        titles = ["Contract", "Kernel", "Verdict", "Cases passed", "Ran on", *_COLUMNS]
        head = f"| {' | '.join(titles)} |\n|{'---|' * 3}--:|---|{'--:|' * len(_COLUMNS)}"
        blocks += [
            f"{head}\n{_within(rows, 26000)}",
            "Figures are the worst over the bank cases. The first three are the kernel's implementation "
            "error, and the last three the format's quantization error.",
        ]
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    facts = {"Hardware": wording.machine(report), "Weights": wording.weights(report), "Versions": versions}
    lines = [f"- {_prose(wording.about(report))}", *(f"- {k}: {_prose(v)}" for k, v in facts.items() if v)]
    lines += [f"- Note: {_prose(notice)}" for notice in report.notices]
    lines += [f"- Known: {_prose(line)}" for line in wording.known_failures(report)]
    blocks.append(_within(lines, 6000))
    if failures := ["\n".join(_failure(entry)) for entry in entries if entry.failing]:
        blocks += ["### Failures", _within(failures, 14000)]
    omissions = [
        f"- {each.what} of {_names(listed(each.contracts), each.kernel)}: {_prose(each.reason)}"
        for each in wording.omissions(report)
    ]
    if omissions:
        blocks += ["### What did not run", _within(omissions, 5000)]
    return "\n\n".join(block.strip("\n") for block in blocks if block) + "\n"


def _row(entry: Entry) -> str:
    worst: dict[str, dict[str, Worst]] = {
        kind: entry.result.worst(kind) for kind in ("implementation", "quantization")
    }
    cells = [
        *map(_code, entry.key),
        f"**{entry.status}**" if entry.failing else entry.status,
        f"{entry.pair.passed} of {len(entry.result.cases) + entry.pair.pending}",
        _prose(entry.result.place),
        *(figure(n, worst[k][n].value) if n in worst[k] else "" for k, n in _COLUMNS.values()),
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _failure(entry: Entry) -> Iterator[str]:
    yield f"{_names(*entry.key)}: {_prose(wording.failed(entry))}\n"
    case = entry.failures()[0]
    lines = [f"{case.verdict} {case.id}"]
    lines += [clipped(f"{finding.check}: {finding.message}", 600) for finding in case.findings[:4]]
    text = visible("\n".join([*lines, case.repeat]))
    fence = "`" * max(3, _longest_run(text) + 1)
    yield f"{fence}text\n{text}\n{fence}\n"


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


def _code(text: str) -> str:
    text = one_line(clipped(text, 200))
    ticks = "`" * (_longest_run(text) + 1)
    space = " " if text != text.strip("` ") or not text else ""
    return f"{ticks}{space}{text}{space}{ticks}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)

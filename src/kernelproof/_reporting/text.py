"""Users' text made safe to show, and numbers as words."""

import math
import re
from collections.abc import Iterable

from kernelproof._results.terminal import printable
from kernelproof._text import counted as counted

_MOST_LISTED = 4
# What XML forbids beyond the control characters, and what breaks a line or reverses it.
_UNSEEN = re.compile(r"[\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
CODE = re.compile(r"(?<!\S)`([^`]+)`(?=[.,;:]*(?!\S))")  # as a diagnosis quotes a step of a formula


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], printable(text))


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def clipped(text: str, most: int) -> str:
    """Shortens a text in the middle, since a traceback ends with its cause."""
    return text if len(text) <= most else f"{text[: most * 2 // 3]} … {text[-(most // 3) :]}"


def listed(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def figure(name: str, value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if name == "cosine":  # to two digits past its run of nines
        digits = min(2 - math.floor(math.log10(1 - value)), 12) if 0 < value < 1 else 3
        return f"{value:.{digits}f}".rstrip("0").rstrip(".")
    if name == "snr_db":
        return f"{value:.1f} dB"
    return re.sub(r"\.?0*e-0?", "e-", f"{value:.2e}") if 0 < value < 0.01 else f"{value:.3g}"


def moment(time: str) -> str:
    """Gives a time for people, from the store's ISO 8601."""
    return f"{time[:10]} {time[11:16]} UTC"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

"""Progress on standard error: a bar on a terminal, and in a log a line for each step and each minute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kernelproof._results.terminal import printable, say

_SECONDS_BETWEEN_LINES = 60
_LEAST_SECONDS, _LEAST_SHARE = 10, 0.02  # before which an estimate would mostly measure the start


@contextmanager
def progress(steps: int, *, estimates: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function that takes a step's name, its cases done and its cases in all. Steps may interleave.

    With `estimates`, every step is expected to run once, and the time left is shown.
    """
    console, shares = Console(stderr=True), dict[str, float]()
    start = last_line = monotonic()
    text, left = (TextColumn(each, markup=False) for each in ("{task.description}", "{task.fields[left]}"))
    columns = text, BarColumn(), TimeElapsedColumn(), left
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None, left="")

        def update(name: str, done: int, total: int) -> None:
            nonlocal last_line
            is_new, shares[name], now = name not in shares, done / max(total, 1), monotonic()
            step = f"[{list(shares).index(name) + 1}/{steps}] {name}"
            share = min(sum(shares.values()) / max(steps, 1), 1) if estimates else shares[name]
            left = _time_left(now - start, share) if estimates else ""
            if not console.is_terminal and (is_new or now - last_line >= _SECONDS_BETWEEN_LINES):
                last_line = now
                say(
                    ", ".join(filter(None, (step if is_new else f"{step}: {done} of {total}", left))),
                    stderr=True,
                )
            bar.update(
                task, description=f"{printable(step)} {done}/{total}", completed=share, total=1, left=left
            )

        yield update


def _time_left(seconds: float, share: float) -> str:
    if seconds < _LEAST_SECONDS or share < _LEAST_SHARE:
        return ""
    left = seconds * (1 - share) / share
    return f"about {left / 60:.0f} min left" if left >= 90 else f"about {max(round(left, -1), 10):.0f} s left"

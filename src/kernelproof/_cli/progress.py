"""Progress on standard error: a bar on a terminal, and a line for each step in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kernelproof._results.terminal import printable, say


@contextmanager
def progress(steps: int) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function that takes a step's name, its cases done and its cases in all."""
    console, seen = Console(stderr=True), list[str]()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def update(name: str, done: int, total: int) -> None:
            if is_new := name not in seen:
                seen.append(name)
            step = f"[{len(seen)}/{steps}] {name}"
            if is_new and not console.is_terminal:
                say(step, stderr=True)
            bar.update(task, description=printable(step), completed=done, total=total)

        yield update

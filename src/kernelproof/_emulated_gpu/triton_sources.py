"""Finding the file that a line of a Triton kernel is in now.

Triton keys its cache by the text and the line numbers of a kernel and its helpers, and not by their paths.
So a binary names the files of whichever copy of the code was compiled first.
"""

import ast
import inspect
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePath
from typing import Any


def current_file(source: Any, path: str, line: int, is_kernels_own: bool) -> str:
    """Gives the file most like `path` in which the kernel, or one of its helpers, spans that line."""
    files = {
        each.fn.__code__.co_filename
        for each in _functions([source.fn, *source.constants.values()])
        if 0 <= line - each.starting_line_number < len(each.raw_src)
    }

    def similarity(file: str) -> tuple[bool, int]:
        is_own = file == source.fn.fn.__code__.co_filename
        ends = zip(reversed(PurePath(file).parts), reversed(PurePath(path).parts), strict=False)
        return is_own == is_kernels_own, len(list(takewhile(lambda pair: pair[0] == pair[1], ends)))

    return max(sorted(files), key=similarity, default=path)


def _functions(waiting: list[Any]) -> Iterator[Any]:
    """Yields the @jit functions among these values, and those that they name."""
    from triton import JITFunction

    seen = set()
    while waiting:
        if isinstance(each := waiting.pop(), JITFunction) and id(each) not in seen:
            seen.add(id(each))
            yield each
            scope = each.__globals__ | dict(inspect.getclosurevars(each.fn).nonlocals)
            waiting += [_named(node, scope) for node in ast.walk(each.parse())]


def _named(node: ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_named(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None

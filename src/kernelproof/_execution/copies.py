"""Importing a kernel with copies in the place of its source files, and seeing which of its lines run."""

import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar

_copies: dict[str, str] = {}


def use(files: dict[str, str]) -> None:
    """Forgets the modules of these files. Until the next call, each is imported from its copy."""
    sys.dont_write_bytecode = True
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _copies.clear()
    _copies.update(files)
    for name, module in list(sys.modules.items()):
        if name in _Finder.found:
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)


def code_of(path: str | Path) -> CodeType:
    """Compiles a file from source, since cached bytecode misses a same-sized edit within one second."""
    source = _copies.get(os.path.realpath(path), path)
    return compile(Path(source).read_bytes(), source, "exec", dont_inherit=True)


@contextmanager
def tracing(files: Container[str], lines: set[tuple[str, int]]) -> Iterator[None]:
    """Adds to `lines` each line of these files that runs in the block."""

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code.co_filename not in files:
            return None
        if event == "line":
            lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


class _Loader(SourceFileLoader):
    """Loads a module from its copy. It keeps its own `__file__`, so that it finds what lies beside it."""

    def get_code(self, fullname: str) -> CodeType:
        return code_of(self.path)


class _Finder:
    found: ClassVar[set[str]] = set()

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, specs), None)
        if spec and spec.origin and os.path.realpath(spec.origin) in _copies:
            cls.found.add(name)
            spec.loader = _Loader(name, spec.origin)
        return spec

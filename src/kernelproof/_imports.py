"""Patching a library for the length of a block, without importing it for kernels that never use it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], AbstractContextManager[Any]]


@contextmanager
def once_imported(name: str, patch: Patch) -> Iterator[None]:
    """Enters `patch` for the named module now if it has been imported, or else as soon as it is."""
    with ExitStack() as undo:
        if name in sys.modules:
            undo.enter_context(patch(sys.modules[name]))
        else:
            sys.meta_path.insert(
                0, finder := _ImportHook(name, lambda module: undo.enter_context(patch(module)))
            )
            undo.callback(sys.meta_path.remove, finder)
        yield


class _ImportHook:
    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._then(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec

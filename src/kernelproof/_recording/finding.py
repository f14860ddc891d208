"""Finding the function to record in a process of the program, as soon as it has been defined.

A module may call its function while its body is still running, and a main script always does. So the body
is traced line by line, as a debugger does it, until it has passed the last line that binds the name.
"""

import dis
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from .attaching import attach
from .sample import VARIABLE, Recording

_MAIN = ("__main__", "__mp_main__")  # the second is the script's name in a worker of multiprocessing
_STARTERS = {"multiprocessing.spawn", "multiprocessing.forkserver"}  # these go on to run the script


def start() -> None:
    """Looks out for the function, in each module that is imported and in the main script."""
    recording = Recording(**json.loads(os.environ[VARIABLE]))
    recording.note("started")
    finder = _Finder(recording)
    sys.meta_path.insert(0, finder)
    if module := sys.modules.get(finder.place) if finder.place not in _MAIN else None:
        finder.attach_to(module)
    elif sys.orig_argv and sys.gettrace() is None:  # a Python that is embedded has no main script
        sys.settrace(finder.await_main)


class _Finder:
    """An import hook and the trace functions that attach the recorder once its target is defined."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.place, _, self._path = recording.target.rpartition(":")

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Gives the module's own spec, with a loader that also attaches the recorder."""
        last = f"/{name.rpartition('.')[2]}"
        if name != self.place and not self.place.endswith((f"{last}.py", f"{last}/__init__.py")):
            return None
        later = (
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        )
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec and spec.loader and (name == self.place or os.path.realpath(spec.origin or "") == self.place):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (  # type: ignore[method-assign]
                self._import(module, execute) if module.__name__ == name else execute(module)
            )
        return spec

    def attach_to(self, module: ModuleType) -> None:
        try:
            attach(module, self._path, self._recording)
            self._recording.note("attached")
        except Exception as error:
            self._recording.note("unattached", str(error))

    def await_main(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Traces until the main script starts, or until it is clear that none will."""
        code, variables = frame.f_code, frame.f_globals
        if code.co_name == "<module>" and variables.get("__name__") in _MAIN:
            if _STARTERS & set(code.co_names) and "__file__" not in variables:
                return None
            sys.settrace(None)
            if self._is_target(variables):
                return self._watch(frame, sys.modules[variables["__name__"]], None)
        elif code.co_qualname == "BaseProcess._bootstrap":
            sys.settrace(None)
        return None

    def _is_target(self, main: dict[str, Any]) -> bool:
        file = os.path.realpath(main.get("__file__") or "")
        names = ("__main__", file, getattr(main.get("__spec__"), "name", None))
        return self.place in names or file.endswith(f"/{self.place.replace('.', '/')}.py")

    def _import(self, module: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        """Runs a module's body under the trace, and attaches afterwards in case the trace could not."""
        outer = sys.gettrace()

        def await_body(frame: FrameType, event: str, argument: Any) -> Any:
            return self._watch(frame, module, outer) if frame.f_globals is vars(module) else None

        if outer in (None, self.await_main, _idle):  # any other is a debugger's, or measures coverage
            sys.settrace(await_body)
        try:
            execute(module)
        finally:
            if sys.gettrace() in (await_body, _idle):
                sys.settrace(outer)
        self.attach_to(sys.modules.get(module.__name__, module))

    def _watch(self, body: FrameType, module: ModuleType, outer: Any) -> Any:
        """Gives the trace function for a module's body, which hands back to `outer` when it has attached."""
        last = self._last_binding(body)

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event != "return" and (frame.f_lineno or 0) <= (last or 0):
                return on_line
            frame.f_trace = None
            if sys.gettrace() is _idle:
                sys.settrace(outer)
            self.attach_to(module)
            return None

        if last is None:
            sys.settrace(outer)
            if module.__name__ in _MAIN:
                script = vars(module).get("__file__", "the command")
                self._recording.note("unattached", f"{script} does not define {self._path}")
            return None
        sys.settrace(_idle)
        return on_line

    def _last_binding(self, body: FrameType) -> int | None:
        """Gives the line on which the last statement ends that binds the function's name, or its class's."""
        lines = [
            each.positions.end_lineno or 0
            for each in dis.get_instructions(body.f_code)
            if each.opname in ("STORE_NAME", "STORE_GLOBAL")
            and each.argval == self._path.partition(".")[0]
            and each.positions
        ]
        return max(lines, default=None)


def _idle(frame: FrameType, event: str, argument: Any) -> None:
    """Keeps tracing on for the frame that is watched, and traces no other."""

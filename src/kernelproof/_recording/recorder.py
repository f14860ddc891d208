"""Seeing each call of a function, and offering some of them to the sample."""

import hashlib
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .sample import Recording, SampledCall

SelfFilter = Callable[[Any], bool]  # says of a method's `self` whether its calls are recorded
_MOST_LAYOUTS = 1 << 16  # that are counted at once


class CallRecorder:
    """Stands in for a callable. Whatever goes wrong in recording a call, the call itself goes ahead."""

    def __init__(
        self, function: Callable[..., Any], recording: Recording, only: SelfFilter | None = None
    ) -> None:
        """Wraps a function. `only` is for a method that other classes or instances share."""
        self.__wrapped__, self._recording, self._only = function, recording, only
        self._signature = inspect.signature(lambda *args, **kwargs: None)
        with suppress(ValueError, TypeError):  # a function in C may have none
            self._signature = inspect.signature(function)
        self._seen: Counter[str] = Counter()
        self._busy: set[int] = set()  # the threads that are saving a call, which may call the function too

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._see(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the function without its recorder, since it may land on another machine."""
        return partial, (self.__wrapped__,)

    def _see(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Offers a call to the sample, and turns any error in that into a note."""
        # This comes first, since torch.compile traces as far as here and must find nothing to do.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return
        if (thread := threading.get_ident()) in self._busy:
            return
        try:
            self._busy.add(thread)
            self._offer(args, kwargs)
        except OSError as error:
            self._recording.note("skipped", f"cannot write to {self._recording.out}: {error.strerror}")
        except Exception as error:
            self._recording.note("skipped", str(error).partition("\n")[0][:300] or type(error).__name__)
        finally:
            self._busy.discard(thread)

    def _offer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recording = self._recording
        if self._only and not self._only(args[0]):
            return
        if not (torch := sys.modules.get("torch")):
            return recording.note("skipped", "no argument is a torch tensor")
        if torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
            return recording.note("skipped", "torch was tracing the function")

        from .snapshot import Snapshot

        snapshot = Snapshot(self._named(args, kwargs))
        layout = _digest(snapshot.layout())
        if len(self._seen) == _MOST_LAYOUTS:
            self._seen.clear()
        self._seen[layout] += 1
        # The rank comes from a hash, so no generator of the program is touched, and a run can be repeated.
        rank = int(_digest(f"{layout} {self._seen[layout]}"), 16) / 2**64
        if rank * self._seen[layout] > recording.most_calls:  # enough earlier calls have lower ranks
            return
        call = SampledCall(layout, _digest(snapshot.family()), rank, snapshot.size())
        # Tensors are read with no lock held: a GPU may be waiting for a process that waits for the lock.
        if call.size < recording.most_bytes and recording.wants(call):
            content = snapshot.to_bytes(recording.target)
            call = call._replace(size=len(content))
            recording.offer(call, content)
        if call.size >= recording.most_bytes:
            recording.note("skipped", f"a call takes {call.size / 1e6:.2g} MB, which is more than --max-mb")

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, str, Any]]:
        """Gives each argument's name, how it was passed and its value, in the order of the signature."""
        parameters = self._signature.parameters
        positional = [name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
        named = [
            (positional[index] if index < len(positional) else f"arg{index}", "position", value)
            for index, value in enumerate(args)
        ]
        for name, parameter in parameters.items():
            if name in kwargs:
                named.append((name, "keyword", kwargs[name]))
            elif parameter.default is not parameter.empty and name not in positional[: len(args)]:
                named.append((name, "default", parameter.default))
        return named + [(name, "keyword", value) for name, value in kwargs.items() if name not in parameters]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

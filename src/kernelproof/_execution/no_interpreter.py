"""Keeping Triton's interpreter out of a check, since it gives wrong verdicts both ways."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

from kernelproof._imports import once_imported
from kernelproof._model.job import Stop


@contextmanager
def without_interpreter() -> Iterator[None]:
    """Makes TRITON_INTERPRET have no effect in the block, and refuses kernels defined under it."""
    with (
        once_imported("triton.knobs", lambda knobs: patch.dict(vars(knobs.runtime), interpret=False)),
        once_imported(
            "triton.runtime.interpreter",
            lambda module: patch.object(module.InterpretedFunction, "run", _refuse),
        ),
    ):
        yield


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Stop(
        "unsupported",
        "it was imported for Triton's interpreter, and must be compiled: unset TRITON_INTERPRET",
    )

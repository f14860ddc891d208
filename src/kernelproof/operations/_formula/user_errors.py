"""Reporting an exception in a user's formula, probe or reference as bad input."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelproof._errors import InputError

_PACKAGE = Path(__file__).parents[2]


@contextmanager
def as_input_error(what: str, *passing: type[Exception]) -> Iterator[None]:
    """Turns an exception in a user's function into bad input, at the innermost line that is theirs.

    The exceptions in `passing` go through as they are.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        frames = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if not Path(each.filename).is_relative_to(_PACKAGE) and "-packages" not in each.filename
        ]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise InputError(f"{what} raised {type(error).__name__}{where}: {error}") from None

"""The error for bad input, which the command line and the pytest plugin show as one message."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    pass


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"the choices are {', '.join(choices) or 'none'}"

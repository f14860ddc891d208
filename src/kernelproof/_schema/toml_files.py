"""Reading a user's TOML file against a schema, with errors that name the file and the key."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelproof._errors import InputError, suggestion
from kernelproof._text_files import MOST_NESTING, check_nesting, read_text, too_deep

_Model = TypeVar("_Model", bound=BaseModel)
_MOST_BYTES = 1 << 20
_MOST_PROBLEMS = 10
# tomllib's time and memory grow with the square of a dotted key's parts, so such a key is refused unread.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MOST_NESTING}}}"""
)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, _MOST_BYTES)
    if _DEEP_KEY.search(text):
        raise too_deep(str(path))
    try:
        content = tomllib.loads(text)
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_unseen_cause(text, str(error))}") from None
    check_nesting(content, str(path))
    return content


def _unseen_cause(text: str, message: str) -> str:
    """Names a character that only looks like ASCII, as a word processor's quotes and spaces do."""
    if not (place := re.search(r"line (\d+), column (\d+)", message)):
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if found.isascii():
        return ""
    return f"; it has U+{ord(found):04X} {unicodedata.name(found, '')} there, in place of plain ASCII"


def validate(model: type[_Model], content: Any, path: Path, within: str = "") -> _Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        # A misspelt key also leaves one missing; the misspelling is the cause.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = [f"{path}: {_key(within, problem['loc'])}: {_cause(model, problem)}" for problem in problems]
        raise InputError("\n".join(lines[:_MOST_PROBLEMS])) from None


def _key(within: str, location: tuple[int | str, ...]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location if str(step).strip())
    return (within + "".join(steps)).lstrip(".")


def _cause(model: Any, problem: Any) -> str:
    if problem["type"] == "extra_forbidden":
        for step in problem["loc"][:-1]:
            model = model.model_fields[step].annotation if step in model.model_fields else model
        return f"unknown key; {suggestion(problem['loc'][-1], getattr(model, 'model_fields', ()))}"
    if problem["type"] == "missing":
        return "missing"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "too_short":
        return "should have at least 1 entry"
    if problem["type"] == "too_long":
        return f"should have at most {problem['ctx']['max_length']} entries"
    if problem["type"] == "model_type":
        return "should be a table"
    try:
        given = repr(problem["input"])
    except ValueError:  # an integer of thousands of digits
        given = "a number of this size"
    return f"{problem['msg'].removeprefix('Input ')}, not {given if len(given) <= 80 else given[:77] + '...'}"

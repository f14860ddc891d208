"""Reading a user's TOML file against a schema, with errors that name the file and the key."""

import codecs
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelproof._errors import InputError, suggestion

_Model = TypeVar("_Model", bound=BaseModel)
_MOST_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise InputError(f"{path}: larger than the limit of 1 MiB")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: byte {error.start} is not {error.encoding}; save the file as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None


def validate(model: type[_Model], content: Any, path: Path, within: str = "") -> _Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        # A misspelt key also leaves one missing; the misspelling is the cause.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = [f"{path}: {_key(within, problem['loc'])}: {_cause(model, problem)}" for problem in problems]
        raise InputError("\n".join(lines)) from None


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
    if problem["type"] == "model_type":
        return "should be a table"
    return f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r}"

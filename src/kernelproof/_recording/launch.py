"""Running a program with the recorder in each of its Python processes."""

import json
import os
import re
import secrets
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from kernelproof._errors import InputError

from . import process
from .sample import VARIABLE, Recording

_MOST_REASONS = 3


@dataclass(frozen=True)
class Recorded:
    status: int  # the program's, as a shell gives it
    files: list[Path]
    reasons: list[str]  # why calls were left out, or why there are none


def record(target: str, out: Path, command: list[str], most_calls: int, most_bytes: int) -> Recorded:
    """Runs the command to its end. The calls that `out` holds already stay, and count towards no limit."""
    target = _checked(target)
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to {out}: {cause}") from None
    with tempfile.TemporaryDirectory(prefix="kernelproof-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "held.json").write_text("[]")
        Path(scratch, "notes").touch()
        prefix = f"call-{secrets.token_hex(3)}"
        recording = Recording(target, str(out.resolve()), prefix, scratch, most_calls, most_bytes)
        paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        added = {VARIABLE: json.dumps(asdict(recording)), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        status = process.run(command, os.environ | added)
        recording.partial.unlink(missing_ok=True)  # of a process that was killed as it wrote
        files = sorted(out.glob(f"{prefix}-*.safetensors"))
        reasons = recording.notes("skipped")[:_MOST_REASONS]
        return Recorded(status, files, reasons if files or reasons else [_why_never_called(recording)])


def _checked(target: str) -> str:
    """Gives the target, with a file's real path, since the program may change its folder."""
    place, _, function = target.rpartition(":")
    if not re.fullmatch(r"\w+(\.\w+)*", function) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*|.+\.py", place):
        raise InputError(f"{target!r} is not MODULE:FUNCTION, MODULE:Class.method or FILE.py:FUNCTION")
    if not place.endswith(".py"):
        return target
    if not os.path.isfile(place):
        raise InputError(f"{target}: the file {place} does not exist")
    return f"{os.path.realpath(place)}:{function}"


def _why_never_called(recording: Recording) -> str:
    place, _, function = recording.target.rpartition(":")
    if recording.notes("attached"):
        return (
            f"the program never called {function}, unless inside torch.compile or TorchScript, where nothing "
            "is recorded (TORCH_COMPILE_DISABLE=1 and PYTORCH_JIT=0 turn those off)"
        )
    if reasons := recording.notes("unattached"):
        return reasons[-1]
    if recording.notes("started"):
        return f"the program never imported {place}"
    return "the program started no Python of 3.11 or later that reads PYTHONPATH (-E, -I and -S prevent it)"

"""Running `kernelproof record` on small programs."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from kernelproof._recording.reading import call_files, read_call
from kernelproof._recording.snapshot import Snapshot


def write(folder: Path, **modules: str) -> None:
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(dedent(text))


def command(target: str, *program: str, options=()) -> list[str]:
    program = program or ("serve.py",)
    record = [sys.executable, "-m", "kernelproof", "record", target, "--out", "calls", *options]
    return [*record, "--", sys.executable, *program]


def record(folder: Path, target: str, *program: str, options=(), **keywords):
    words = command(target, *program, options=options)
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=300, **keywords)


def saved(folder: Path) -> list[dict]:
    """Gives the arguments of each saved call, by name."""
    calls = map(read_call, call_files(folder / "calls"))
    return [{each.name: each.value for each in call.arguments} for call in calls]


def save(folder, arguments, name="call-1"):
    """Writes the file that `record` would."""
    snapshot = Snapshot([(key, "position", value) for key, value in arguments.items()])
    (path := folder / f"{name}.safetensors").write_bytes(snapshot.to_bytes("ops:f"))
    return path


def run(folder, *words):
    command = [sys.executable, "-m", "kernelproof", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)

"""One call of a program: its operands go to one file, and its outputs come from another."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from kernelproof._errors import InputError
from kernelproof._model.job import Stop
from kernelproof._process_endings import describe_exit
from kernelproof._tensor_files import read_tensors

from . import supervisor

REFUSES, CANNOT_RUN_HERE = 65, 77  # EX_DATAERR of sysexits.h, and the skip of Automake and Meson


class ProgramProcess:
    """Runs a program once for each call, through a supervisor that lasts until `close`."""

    def __init__(self, command: list[str], device: str, timeout: float) -> None:
        self._command, self._device, self._timeout = command, device, timeout
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._folder: Path | None = None

    def start(self, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
        """Starts a call in an emptied folder, so that no earlier output can be taken for this one's."""
        if self._supervisor is None:
            self._supervisor = subprocess.Popen(
                supervisor.COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            self._folder = Path(self._receive())
        assert self._folder and self._supervisor.stdin
        shutil.rmtree(self._folder / "call", ignore_errors=True)
        try:
            self._path("in").parent.mkdir()
            dense = {name: np.asarray(each, order="C") for name, each in tensors.items()}
            self._path("in").write_bytes(save(dense, metadata))
        except OSError as error:
            cause = f"cannot write a program's operands in {self._folder}: {error.strerror}"
            self.close()
            raise InputError(f"{cause}; set TMPDIR to another folder") from None
        command = [*self._command, str(self._path("in")), str(self._path("out"))]
        with contextlib.suppress(BrokenPipeError):  # `finish` says so
            self._supervisor.stdin.write(json.dumps([command, self._timeout]).encode() + b"\n")
            self._supervisor.stdin.flush()

    def finish(self) -> dict[str, np.ndarray]:
        """Waits for the call and gives its tensors. Raises Stop unless it succeeded and left a whole file."""
        status, said = self._receive()
        said = said.replace(f"{self._path('in').parent}/", "")  # a message must not differ from run to run
        tail = f": {said}" if said else ""
        if status == "hung":
            raise Stop("hung", f"no answer within the timeout of {self._timeout:g} s{tail}")
        if status == "unstarted":
            raise Stop("crashed", f"it cannot be started{tail}")
        if status == REFUSES:
            raise Stop("refused", said or "it gave no reason")
        if status == CANNOT_RUN_HERE:  # a kernel whose every refusal names the device is skipped
            raise Stop("refused", f"it cannot run here on device {self._device}{tail}")
        if status:
            raise Stop("crashed" if status < 0 else "raised", f"it ended with {describe_exit(status)}{tail}")
        if not self._path("out").is_file():
            raise Stop("crashed", f"it ended with exit status 0, but wrote no output file{tail}")
        try:
            return read_tensors(self._path("out"))
        except (ValueError, OSError, MemoryError) as error:
            raise Stop("crashed", f"its output is not a whole safetensors file: {error}") from None

    def close(self) -> None:
        if self._supervisor is not None:
            with contextlib.suppress(BrokenPipeError), self._supervisor:  # closes its input, and waits for it
                pass
            self._supervisor.wait()
            self._supervisor = None
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def _path(self, name: str) -> Path:
        assert self._folder
        return self._folder / "call" / f"{name}.safetensors"

    def _receive(self) -> Any:
        assert self._supervisor and self._supervisor.stdout
        if line := self._supervisor.stdout.readline():
            return json.loads(line)
        self.close()
        raise Stop("crashed", "the process that started it has ended")

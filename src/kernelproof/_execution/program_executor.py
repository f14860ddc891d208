"""An executor whose kernel is a program in any language. docs/programs.md has the protocol."""

import hashlib
import platform
import re
from numbers import Real

import numpy as np

from kernelproof._errors import InputError
from kernelproof._model.environment import AUTO, EMULATED, Environment, installed_version
from kernelproof._model.job import NO_OUT, Attempt, Job, Outcome, Stop, identical
from kernelproof.kernels._registry import Request
from kernelproof.operations._operation import Arguments

from .names import command_of, kernel_files
from .program_process import ProgramProcess
from .repeats import repeat

PROTOCOL = 1
_UNCHECKED = (
    "not checked, as a program is given files: strided and broadcast views, stray reads and writes, "
    "`out`, reused buffers, streams and graphs"
)


class ProgramExecutor:
    runs_apart = True

    def __init__(self, kernel: str, device: str | None, timeout: float) -> None:
        self._kernel, self._device = kernel, device or AUTO
        if self._device in EMULATED:
            raise InputError(
                f"kernel {kernel} is a program, which cannot use an emulated {device}; "
                "launch its code object from Python with kernelproof.amd.launch"
            )
        if not re.fullmatch(rf"{AUTO}|cpu|cuda(:\d+)?", self._device):
            raise InputError(f"device {device!r} is not supported; use cpu, cuda or cuda:N, on ROCm too")
        self._program = ProgramProcess(command_of(kernel), self._device, timeout)
        self._metadata: dict[str, str] = {}
        self._job, self._outcome = Job({}), Outcome()

    def load(self, request: Request) -> Environment:
        """Describes the program without asking torch, which may not see the program's device."""
        stated = {
            "kernelproof": PROTOCOL,
            "operation": request.operation,
            "format": request.fmt,
            "variant": request.variant,
            "largest": request.largest,
            "device": self._device,
        }
        self._metadata = {key: str(value) for key, value in stated.items() if value is not None}
        versions = {"python": platform.python_version(), "program": self._digest()}
        for name in ("kernelproof", "torch", "numpy", "ml_dtypes"):
            versions[name] = installed_version(name) or "unknown"
        place = "the program's own choice" if self._device == AUTO else "what the program was asked to use"
        return Environment(self._device, place, None, versions)

    def submit(self, job: Job) -> None:
        self._job, self._outcome = job, Outcome()
        if job.layouts and (job.views or job.broadcasts):
            self._outcome = Outcome("unsupported", "`layouts` was not checked: a program is given no views")
            return
        if odd := [name for name, each in job.arguments.items() if not isinstance(each, np.ndarray | Real)]:
            self._outcome = Outcome(
                "unsupported", f"a program takes tensors and numbers; `{odd[0]}` is neither"
            )
            return
        if job.views or job.broadcasts or job.other_contents:
            self._outcome.notes.append(_UNCHECKED)
        if job.out_may_be:
            self._outcome.notes.append(NO_OUT)
        try:
            self._start(job.other_contents or job.arguments)
        except Stop as stop:
            self._outcome.status, self._outcome.message = stop.status, stop.message

    def collect(self) -> Outcome:
        job, outcome = self._job, self._outcome
        try:
            if outcome.status != "done":
                return outcome
            outputs = self._finish(job.other_contents or job.arguments, "")
            if not job.other_contents:
                outcome.runs.append(Attempt("", outputs))
            elif difference := repeat(self._run, job.deterministic):
                outcome.violations.append(("deterministic", difference))
        except Stop as stop:
            outcome.status, outcome.message = stop.status, stop.message
        return outcome

    def close(self) -> None:
        self._program.close()

    def _run(self, how: str) -> list[np.ndarray]:
        self._start(self._job.arguments)
        outputs = self._finish(self._job.arguments, f" ({how})")
        if not any(identical(outputs, run.outputs) for run in self._outcome.runs):
            self._outcome.runs.append(Attempt(how, outputs))
        return outputs

    def _start(self, arguments: Arguments) -> None:
        names = {"operands": ",".join(arguments), "in_place": ",".join(self._job.in_place)}
        self._program.start({name: _tensor(each) for name, each in arguments.items()}, self._metadata | names)

    def _finish(self, arguments: Arguments, how: str) -> list[np.ndarray]:
        try:
            tensors = self._program.finish()
        except Stop as stop:
            raise Stop(stop.status, stop.message + how) from None
        results = [name for name in tensors if name not in arguments]
        wanted = [f"out{i}" for i in range(max(len(results), 1)) if self._job.has_results]
        wanted += self._job.in_place
        if set(wanted) - set(tensors) or set(results) - set(wanted):
            held = ", ".join(tensors) or "no tensor"
            self._violation("type", f"its output holds {held}, and should hold {', '.join(wanted)}{how}")
        for name, value in arguments.items():  # it may write back all that it read
            if name in tensors and name not in wanted and not identical([tensors[name]], [_tensor(value)]):
                self._violation("memory", f"changed the input `{name}`{how}")
        return [tensors[name] for name in wanted]

    def _violation(self, check: str, message: str) -> None:
        self._outcome.violations.append((check, message))
        raise Stop("done")

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for path in kernel_files(self._kernel):
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"kernel {self._kernel}: cannot read {path}: {error.strerror}") from None
        return digest.hexdigest()[:16]


def _tensor(value: object) -> np.ndarray:
    """Gives an operand as an array. A Python float becomes float32."""
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float32 if isinstance(value, float) else None)

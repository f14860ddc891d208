"""One worker for all the edits of a kernel, replaced whenever an edit may have harmed it."""

import contextlib
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._execution.messages import Copies, Environment, Outcome
from kernelproof._execution.worker_executor import WorkerExecutor
from kernelproof._results.model import CaseResult
from kernelproof._running.setting import Setting
from kernelproof.kernels._registry import Request

from .source_edits import Edit


class EditWorker:
    def __init__(self, executor: WorkerExecutor, request: Request, files: list[Path], folder: Path) -> None:
        self.executor, self._request, self._folder = executor, request, folder
        self._unedited = {str(file): str(file) for file in files}
        self._written: dict[Edit, str] = {}
        self._used = False  # an edit has run in this process

    def load_traced(self) -> Environment:
        """The unedited kernel, whose outcomes then say which lines ran."""
        return self.executor.load(self._request, Copies(self._unedited, traced=True))

    def run(self, edit: Edit, setting: Setting) -> CaseResult:
        """A failure stands only in a fresh process, or in one where the unedited kernel still passes."""
        used, self._used = self._used, True
        files = self._unedited | {str(edit.module.path): self._copy(edit)}
        result = self._run(files, setting)
        if result.verdict == "pass":
            return result
        checks = {finding.check for finding in result.findings}
        healthy = self.executor.running and self._run(self._unedited, setting).verdict == "pass"
        if not healthy or "memory" in checks:
            self.executor.close()
            self._used = False
        return self.run(edit, setting) if used and not healthy else result

    def _run(self, files: dict[str, str], setting: Setting) -> CaseResult:
        with contextlib.suppress(InputError):
            if self.executor.running:
                self.executor.load(self._request, Copies(files))
                return setting.run(self.executor)[0][0]
        self.executor.close()  # some modules can be imported only once in a process
        try:
            self.executor.load(self._request, Copies(files))
        except InputError as error:
            return setting.judge(Outcome("raised", str(error)))
        return setting.run(self.executor)[0][0]

    def _copy(self, edit: Edit) -> str:
        """A file of its own for each edit, since Triton reads source through a cache keyed by file name."""
        if edit not in self._written:
            path = self._folder / f"edit{len(self._written)}_{edit.module.path.name}"
            path.write_text(edit.text(), encoding="utf-8")
            self._written[edit] = str(path)
        return self._written[edit]

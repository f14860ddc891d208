"""One worker for all the edits of a kernel, replaced whenever an edit may have harmed it."""

from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._execution.worker_executor import WorkerExecutor
from kernelproof._model.job import Copies, Outcome
from kernelproof._model.result import CaseResult
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Runner

from .source_edits import Edit


class EditWorker:
    def __init__(self, runner: Runner, kernel: str, files: list[Path], folder: Path) -> None:
        """Gives the runner's worker the unedited kernel, and has it say which lines ran."""
        executor = runner.executor(kernel)
        assert isinstance(executor, WorkerExecutor)
        self._runner, self._kernel, self.executor, self._folder = runner, kernel, executor, folder
        self._unedited = {str(file): str(file) for file in files}
        self._written: dict[Edit, str] = {}
        self._used = False  # an edit has run in this process
        executor.copies = Copies(self._unedited, traced=True)

    def run(self, edit: Edit, prepared: PreparedCase) -> CaseResult:
        """Runs an edit. A failure counts in a fresh process, or if the unedited kernel still passes there."""
        used, self._used = self._used, True
        files = self._unedited | {str(edit.module.path): self._copy(edit)}
        result = self._run(files, prepared)
        if result.verdict == "pass":
            return result
        checks = {finding.check for finding in result.findings}
        healthy = self.executor.running and self._run(self._unedited, prepared).verdict == "pass"
        if not healthy or "memory" in checks:
            self.executor.close()
            self._used = False
        return self.run(edit, prepared) if used and not healthy else result

    def _run(self, files: dict[str, str], prepared: PreparedCase) -> CaseResult:
        self.executor.copies, was_running = Copies(files), self.executor.running
        try:
            self._runner.load(self._kernel, prepared.contract)
        except InputError as error:
            if not was_running:
                return prepared.judge(Outcome("raised", str(error)))
            self.executor.close()  # some modules can be imported only once in a process
            return self._run(files, prepared)
        return self._runner.call(prepared, [self._kernel])[0].result

    def _copy(self, edit: Edit) -> str:
        """Writes each edit to a file of its own, since Triton caches source by the file's name."""
        if edit not in self._written:
            path = self._folder / f"edit{len(self._written)}_{edit.module.path.name}"
            path.write_text(edit.text(), encoding="utf-8")
            self._written[edit] = str(path)
        return self._written[edit]

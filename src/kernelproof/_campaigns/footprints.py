"""Checking that the files which a kernel loads stay the same throughout a run, on every machine."""

import os

from kernelproof._errors import InputError
from kernelproof._execution.footprint import ABSENT, IMPORT, WRITTEN, has_changed
from kernelproof._store.records import Pair, Run
from kernelproof._store.writer import Writer

from .case_runner import Reply
from .ray_pool import Pool


class Footprints:
    def __init__(self, store: Writer, run: Run, pairs: list[Pair]) -> None:
        self._store, self._run = store, run
        self._pairs = {pair.kernel: pair for pair in pairs if pair.environment}
        self._known = {kernel: store.footprint(run, kernel) for kernel in self._pairs}

    def begin(self, pool: Pool) -> None:
        for kernel, pair in self._pairs.items():
            self._keep(kernel, pool.footprint((pair.contract_source, pair.kernel_source), []))

    def changes(self, pool: Pool) -> dict[str, list[str]]:
        """Gives, by kernel, the files and imports that differ now that it has been loaded again."""
        changes = {}
        for kernel, pair in self._pairs.items():
            known = self._known[kernel]
            now = pool.footprint((pair.contract_source, pair.kernel_source), list(known))
            changes[kernel] = [key for key in now if has_changed(key, known.get(key, ABSENT), now[key])]
        return changes

    def add(self, pair: Pair, answer: Reply) -> None:
        """Raises InputError if the answer comes from other code than the run's earlier ones."""
        loaded, known = answer.footprint, self._known[pair.kernel]
        if pair.environment and pair.environment.architecture != answer.environment.architecture:
            # Each kind of GPU has its own builds of libraries, so only the kernel's own folder must agree.
            loaded = {k: v for k, v in loaded.items() if not os.path.isabs(k) and not k.startswith(IMPORT)}
        for key, value in loaded.items():
            if has_changed(key, known.get(key, value), value, within_a_run=True):
                raise InputError(
                    f"kernel {pair.kernel} is not the same as when the run began, in {key} on {answer.host}"
                )
        self._keep(pair.kernel, loaded)

    def _keep(self, kernel: str, loaded: dict[str, str]) -> None:
        known = self._known[kernel]
        if news := {key: value for key, value in loaded.items() if known.get(key) not in (value, WRITTEN)}:
            known |= news
            self._store.add_to_footprint(self._run, kernel, news)

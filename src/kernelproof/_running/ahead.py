"""Working out the operands and oracles of the next cases, on threads, while the kernels run this one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract

from .prepared import PreparedCase

_MOST_ELEMENTS = 1 << 26  # of a case that is held beside others
Build = Callable[[], PreparedCase]


class Ahead:
    """Prepares cases before their turn. The number of threads changes no result."""

    def __init__(self, contract: Contract, cases: Sequence[Case], threads: int) -> None:
        # A user's formula or probe may draw from a global generator, and so stays on the caller's thread.
        self._cases, self._depth = cases, 0 if contract.is_own else threads
        self._pool, self._begun = ThreadPoolExecutor(threads), dict[int, Future[PreparedCase]]()

    def take(self, index: int, builder: Callable[[Case], Build | None]) -> PreparedCase | None:
        """Gives this case if it was begun earlier, and begins those after it for which there is a builder."""
        begun = self._begun.pop(index, None)
        try:
            prepared = begun.result() if begun else None
        except InputError:  # it may fit in its turn, or else is refused then
            prepared = None
        for later, case in enumerate(self._cases[index : index + self._depth + 1], index):
            if case.shape.elements() > _MOST_ELEMENTS:
                break
            if later > index and later not in self._begun and (build := builder(case)):
                self._begun[later] = self._pool.submit(_with_oracle, build)
        return prepared

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _with_oracle(build: Build) -> PreparedCase:
    prepared = build()
    prepared.run_oracle()
    return prepared

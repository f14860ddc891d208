"""Hypothesis finds a failure and shrinks its shape. Then as much of its operands as can be is zeroed."""

import contextlib
import random
import tempfile
import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace

import hypothesis
import numpy as np
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import NoSuchExample, Unsatisfiable

from kernelproof._model.case import Case
from kernelproof._model.result import CaseResult
from kernelproof._running.memory import DoesNotFit
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Progress
from kernelproof.operations._operation import Shape

from .candidates import HuntCase, candidates, whole_axes
from .shapes import is_open, listed, smaller
from .target import Target

_LEAST_SHRINK_SECONDS = 10
_MOST_ZEROINGS = 64  # tries for one axis
_SETTINGS = hypothesis.settings(
    max_examples=10**9,
    database=None,
    deadline=None,
    derandomize=False,
    phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


class _OutOfTime(BaseException):
    """Ends a search. It is no Exception, which Hypothesis would take for a failure."""


@dataclass
class Counterexample:
    candidate: HuntCase
    prepared: PreparedCase
    result: CaseResult

    @property
    def size(self) -> int:
        return sum(map(np.size, self.prepared.operands.arguments.values()))


@dataclass
class Hunt:
    target: Target
    seconds: float
    progress: Progress
    passed: Counter[str] = field(default_factory=Counter)  # by shape
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    unchecked: str | None = None  # why a case was skipped that may not be
    failure: Counterexample | None = None  # the smallest so far
    _start: float = 0.0
    _allowed: float = 0.0
    _answers: dict[str, bool] = field(default_factory=dict)  # so that a racy kernel shrinks too

    def run(self, seed: int) -> None:
        if reason := self.target.blank.reason:
            self.skipped[reason] += 1
            return
        strategy = candidates(self.target.contract, self._given_shapes())
        self._allow(self.seconds)
        with tempfile.TemporaryDirectory(prefix="kernelproof-") as folder:
            set_hypothesis_home_dir(folder)  # or its caches would litter the working directory
            try:
                with contextlib.suppress(_OutOfTime, NoSuchExample, Unsatisfiable):
                    hypothesis.find(strategy, self._fails, settings=_SETTINGS, random=random.Random(seed))
            finally:
                set_hypothesis_home_dir(None)
        for shrink in (self._cut_sizes, self._zero_operands):
            self._allow(max(self.seconds, _LEAST_SHRINK_SECONDS) / 3)
            with contextlib.suppress(_OutOfTime):
                if self.failure:
                    shrink(self.failure)

    def _given_shapes(self) -> list[Shape]:
        contract = self.target.contract
        shapes = listed(contract)
        if contract.interpreter_shapes:
            first = Case("probe", shapes[0], 0, contract.operation.probes[0].name)
            self.target.run(self.target.build(HuntCase(first).as_case(contract)))
            if self.target.too_large:
                return [*contract.interpreter_shapes]
        return shapes

    def _allow(self, seconds: float) -> None:
        self._start, self._allowed = time.monotonic(), seconds

    def _fails(self, candidate: HuntCase) -> bool:
        spent = time.monotonic() - self._start
        if spent > self._allowed and self._answers:
            raise _OutOfTime
        self.progress("shrinking" if self.failure else "searching", int(spent), round(self._allowed))
        if (key := repr(candidate)) not in self._answers:
            self._answers[key] = self._try(candidate)
        return self._answers[key]

    def _try(self, candidate: HuntCase) -> bool:
        try:
            prepared = self.target.build(candidate.as_case(self.target.contract))
        except DoesNotFit:
            if candidate.case.shape in listed(self.target.contract):
                raise
            self.skipped["a shape that is not listed needs more memory than this machine has free"] += 1
            return False
        result = self.target.run(prepared)
        if result.findings and not result.known:
            return self._keep(Counterexample(candidate, prepared, result))
        if self.failure is None and result.verdict == "pass":
            self.passed[candidate.case.shape.label] += 1
        elif self.failure is None:
            self.skipped[f"{'known failure: ' * result.known}{result.reason}"] += 1
            if result.verdict == "skipped" and not result.waived:
                self.unchecked = self.unchecked or f"{result.id} was skipped: {result.reason}"
        return False

    def _keep(self, failure: Counterexample) -> bool:
        """Keeps a failure if it is no larger, and says whether it fails the same check as the last."""
        if self.failure is None:
            self._allow(max(self.seconds, _LEAST_SHRINK_SECONDS) / 3)
        elif failure.result.findings[0].check != self.failure.result.findings[0].check:
            return False
        if self.failure is None or failure.size <= self.failure.size:
            self.failure = failure
        return True

    def _cut_sizes(self, failure: Counterexample) -> None:
        """Shrinks each size in turn, since Hypothesis seldom gets from a listed shape to a free one."""
        names = deque(failure.candidate.case.shape.model_dump() if is_open(self.target.contract) else ())
        while names:
            found, name = (self.failure or failure).candidate, names.popleft()
            cases = (replace(found.case, shape=each) for each in smaller(found.case.shape, name))
            if any(self._fails(replace(found, case=case)) for case in cases):
                names += [] if (self.failure or failure).candidate is found else [name]

    def _zero_operands(self, failure: Counterexample) -> None:
        """Zeroes a part along each axis if the case then still fails, and else tries its halves."""
        for whole in whole_axes(self.target.contract):
            parts, tries = deque([whole]), 0
            while parts and tries < _MOST_ZEROINGS:
                part = parts.popleft()
                slices = part.of(failure.prepared.operands.arguments[part.operand])
                if not slices.any():
                    continue
                tries += 1
                if self._fails(replace(failure.candidate, zeros=(*failure.candidate.zeros, part))):
                    failure = self.failure or failure
                elif len(slices) > 1:
                    middle = (part.start + part.stop) / 2
                    parts += [replace(part, stop=middle), replace(part, start=middle)]

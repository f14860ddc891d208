"""The job that the run loop gives an executor, and the outcome that it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from kernelproof.kernels._registry import Request
from kernelproof.operations._operation import Adapter, Arguments
from kernelproof.oracles._rounding import bits

from .environment import Environment

NO_OUT = "`out_may_be` was not checked: the kernel takes no `out`"
Status = Literal["done", "refused", "raised", "crashed", "hung", "too-large", "unsupported"]


@dataclass(frozen=True)
class Copies:
    """For each of a kernel's source files, by its real path, the file to import in its place."""

    files: dict[str, str]
    traced: bool = False


@dataclass(frozen=True)
class Job:
    """One case for one kernel. Its outputs are the returned results, and then the operands in place."""

    arguments: Arguments  # an array becomes a tensor, and anything else is passed as it is
    in_place: tuple[str, ...] = ()
    also_returns: bool = False  # without it, what a kernel with operands in place returns is ignored
    keeps_strides: bool = True  # or else every tensor is contiguous, whatever its array is
    views: bool = False
    broadcasts: bool = False  # operands whose rows are all equal are also passed with a stride of 0
    other_contents: Arguments | None = None  # given for the checks of state
    deterministic: bool = True
    out_may_be: str | None = None
    layouts: tuple[str, ...] | None = None  # the only ones to pass, which the kernel then may not refuse
    refusal: str | None = None  # the operands are to be refused, by any exception that has this word
    has_stand_ins: bool = False  # so it may be skipped if it would take long to emulate
    through: Adapter | None = None  # turns the kernel into a function of these arguments
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)  # in elements, as the arrays had them

    def __post_init__(self) -> None:
        for name, value in self.arguments.items() if self.keeps_strides else ():
            # NumPy gives a new axis a stride of 0, and torch has no negative ones.
            if isinstance(value, np.ndarray) and min(value.strides, default=0) >= value.flags.c_contiguous:
                self.strides.setdefault(name, tuple(each // value.itemsize for each in value.strides))

    @property
    def has_results(self) -> bool:
        return self.also_returns or not self.in_place


@dataclass(frozen=True)
class Attempt:
    """The outputs of one call, and how it differed from a plain call."""

    how: str
    outputs: list[np.ndarray]


@dataclass
class Outcome:
    status: Status = "done"
    message: str = ""
    runs: list[Attempt] = field(default_factory=list)  # only those whose outputs differ from the earlier ones
    plain_runs: int | None = None  # how many came before the first view, if nothing was violated by then
    violations: list[tuple[str, str]] = field(default_factory=list)  # a check's name and what it saw
    notes: list[str] = field(default_factory=list)
    emulated: str | None = None  # the architecture whose machine code ran on the CPU
    unlaunched: str | None = None  # why a pass says nothing, unless some case launches machine code
    unpinned: set[str] = field(default_factory=set)  # instructions whose rounding the emulator had to guess
    # The outputs of a call, and what it gave instead with those instructions rounding another plausible way.
    guesses: list[tuple[list[np.ndarray], list[np.ndarray]]] = field(default_factory=list)
    lines: set[tuple[str, int]] = field(default_factory=set)  # of traced copies: those that have run so far
    spoiled: bool = False  # the process or its device cannot be trusted with another job


@dataclass
class Stop(Exception):
    """Ends a job. With the status `done`, a violation has been recorded."""

    status: Status
    message: str = ""


class Executor(Protocol):
    """Calls one kernel. The runner works on the oracle between `submit` and `collect`."""

    runs_apart: bool  # the kernel works in another process, beside the oracle and other kernels

    def load(self, request: Request) -> Environment:
        """Raises Unavailable, or InputError for a kernel or device that is wrongly named."""

    def submit(self, job: Job) -> None: ...

    def collect(self) -> Outcome: ...

    def close(self) -> None:
        """Ends its process, if it has one. A later job starts another."""


Backends = Callable[[str, str | None, float], Executor]  # takes a kernel's name, a device and a timeout


def identical(a: list[np.ndarray], b: list[np.ndarray]) -> bool:
    return len(a) == len(b) and all(
        x.dtype == y.dtype and np.array_equal(bits(x), bits(y)) for x, y in zip(a, b, strict=True)
    )

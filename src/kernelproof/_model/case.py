"""Cases: small, plain data from which any process rebuilds the same operands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from kernelproof.operations._operation import Operands, Shape

from .contract import Contract


@dataclass(frozen=True)
class Sweep:
    """A case's place in the sweep.

    A kernel may refuse a size that is not `required`. It may also be made for aligned sizes alone, for one
    batch size, or for rows that fit in one tile. A scout is a case that finds out one of these: if a kernel
    is wrong at it, it is skipped, and so are the cases behind it. But a scout may itself lie in a faulty
    band of sizes, so the next one overrules it by passing.
    """

    dimension: str
    required: bool = False
    scouts: str | None = None  # what it finds out
    behind: tuple[str, ...] = ()  # what must have been found out
    overrules: tuple[str, ...] = ()  # what is found out after all if this scout passes
    foremost: bool = False  # it is among the likeliest to show a fault, so it is worth a slow run

    @property
    def is_tentative(self) -> bool:
        """Says whether a kernel that is wrong at this size may still pass."""
        return bool(self.scouts or self.behind)


@dataclass(frozen=True)
class Case:
    # A `views` case passes strided operands, and a `state` case calls again and again in one set of buffers.
    kind: Literal["bank", "probe", "views", "state", "refusal", "call"]
    shape: Shape
    seed: int
    name: str = ""  # of the probe, or of the call, or the word that a refusal must hold, or `broadcast`
    entry: int = 0  # of the bank
    stand_in: bool = False  # at one of the contract's interpreter_shapes
    further: bool = False  # at one of its probe_shapes or large_shapes, or in the sweep
    sweep: Sweep | None = None
    # Gives its operands, in place of the bank or the probe. A recorded `call` has only these.
    operands: Callable[[], Operands] | None = field(default=None, compare=False, repr=False)
    # Gives the contract of this case alone, as when a torch reference is traced for each recorded call.
    contract: Callable[[], Contract] | None = field(default=None, compare=False, repr=False)

    @property
    def is_probe(self) -> bool:
        return self.kind not in ("bank", "call")

    @property
    def id(self) -> str:
        if self.kind == "call":
            return f"call-{self.name}"
        head = {
            "bank": f"bank-{self.entry:02d}",
            "probe": f"probe-sweep-{self.sweep.dimension}-{self.name}"
            if self.sweep
            else f"probe-{self.name}",
            "views": f"probe-{self.name or 'strided'}-views",
            "state": "probe-repeats-and-reused-buffers",
            "refusal": f"probe-refuses-{self.name}",
        }[self.kind]
        return "-".join(filter(None, (head, self.shape.label, f"seed{self.seed}")))

"""The parts of an operation: its shapes, operands, probes and expected outputs."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from kernelproof.fixtures._bank import Bank, Draw, Provenance
from kernelproof.oracles._envelope import Accumulator
from kernelproof.oracles._formats import Format
from kernelproof.oracles._tape.block_formats import from_bytes
from kernelproof.oracles._tape.dtypes import widen
from kernelproof.oracles._tape.model import Tape
from kernelproof.oracles._tape.packed import Packed

Rng = np.random.Generator
Size = Annotated[int, Field(ge=1, le=1 << 20)]
Arguments = dict[str, Any]  # arrays and floats in the order of the signature; FP8 arrays carry their dtype
Adapter = Callable[[Callable[..., Any]], Callable[..., Any]]  # takes a kernel and gives another


class Shape(BaseModel):
    """One entry of a contract's `shapes`."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)
    kinds: ClassVar[tuple[str, ...]] = ()  # the optional keys that decide what is computed, and not how much

    @property
    def label(self) -> str:
        """Gives the shape as it stands in a case's id. A long list is given by its length and checksum."""
        parts = []
        for key, value in self.model_dump(exclude_none=True).items():
            text = "x".join(map(str, value)) if isinstance(value, list) else value
            if isinstance(value, list) and len(value) > 8:
                text = f"{len(value)}.{zlib.crc32(text.encode()):08x}"
            parts.append(text if key == "dtype" else f"{key.replace('_', '')}{text}")
        return "-".join(parts)

    @property
    def input_dtype(self) -> str | None:
        return getattr(self, "dtype", None)

    @property
    def rank(self) -> int | None:
        """Gives the rank of the operands, where the shape chooses it."""
        return None

    @property
    def batched(self) -> bool:
        """Says whether the first operand may have several rows."""
        return True

    @property
    def token_counts(self) -> tuple[str, ...]:
        """Gives the names of the dimensions that count tokens."""
        return ("m",)

    @property
    def left_to_the_bank(self) -> tuple[str, ...]:
        """Gives the names of the rows and columns of a matrix, if the shape need not give their sizes."""
        return ()

    def complete(self) -> "Shape":
        """Gives the shape with a size for each dimension that was left to the bank."""
        return self

    def elements(self) -> int:
        """Gives the size of the largest operand or result."""
        raise NotImplementedError

    def terms(self) -> int:
        """Gives how many products the operation's sums have in all, or its elements if it has none."""
        return self.elements()


@dataclass(frozen=True)
class Numerics:
    """The keys of a contract that change which results are right."""

    fmt: Format
    variant: str | None
    accumulator: Accumulator
    largest: float | None = None  # the value of a quantizer's largest code, if it is not the format's
    amax_floor: float = 0.0  # how much a quantizer may add to an amax, or raise it to
    scale_rule: str | None = None  # with None, any one of the formula's will do
    ties: str = "even"  # where ties go in a rounding to the elements of a block format


@dataclass(frozen=True)
class Operands:
    """The arguments of one case, with their origin and how a kernel is to get them."""

    arguments: Arguments
    provenance: Provenance | None = None
    original: np.ndarray | None = None  # the bfloat16 weights behind a packed pair
    _: KW_ONLY
    keeps_strides: bool = False  # a kernel gets these arrays with their strides, and not contiguous
    through: Adapter | None = None  # wraps a kernel that takes them nested, or by keyword


@dataclass(frozen=True)
class Expected:
    """One output. Without `low` and `high` it must match bit for bit, but for the payload of a NaN."""

    name: str
    axes: tuple[str, ...]
    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    written: np.ndarray | None = None  # of an output changed in place: which elements are to change
    _: KW_ONLY
    signed_zero: bool = True  # an FP8 zero keeps its sign; a wider one in an envelope may have either
    unjudged: np.ndarray | None = None  # the elements at which a sound kernel may overflow

    def outside(self, theirs: np.ndarray) -> np.ndarray:
        """Says for each element of a kernel's output whether it is judged and lies outside the envelope."""
        low, high = (widen(self.value if end is None else end) for end in (self.low, self.high))
        got = widen(theirs)
        sound = (low <= got) & (got <= high)
        return ~(sound if self.unjudged is None else sound | self.unjudged)

    def adopting(self, theirs: np.ndarray) -> "Expected":
        """Gives this output with a kernel's own element as the reference wherever that is sound."""
        if self.low is None or self.high is None:
            return self
        got, value, low, high = (
            each.astype(np.float32) for each in (theirs, self.value, self.low, self.high)
        )
        return replace(
            self, value=np.where((low <= got) & (got <= high) & (got != value), theirs, self.value)
        )


@dataclass(frozen=True)
class Reference:
    """What a kernel's outputs are held to in one case."""

    outputs: tuple[Expected, ...]
    # Takes a kernel's outputs and gives the expected ones, where a sound choice in one decides another.
    given: Callable[[list[np.ndarray]], tuple[Expected, ...]] | None = None
    # Does the same under each of a formula's scale rules that could fit, with the nearest rule first.
    by_rule: Callable[[list[np.ndarray]], dict[str, tuple[Expected, ...]]] | None = None

    def unpacked(self, theirs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Gives a kernel's outputs with FP4 and E8M0 in their own dtypes, as they are expected."""
        return [from_bytes(got, each.value.dtype) for got, each in zip(theirs, self.outputs, strict=True)]


@dataclass(frozen=True)
class Quantization:
    """What quantizing the weights has lost. The oracle is run on both, and no kernel has a part in it."""

    original: np.ndarray
    packed: Packed
    outputs: tuple[np.ndarray, np.ndarray] | None = None  # from the original weights, and from the packed


@dataclass(frozen=True)
class Probe:
    """Operands built to expose a kind of fault. `exact` promises that every order of summation is exact."""

    name: str
    build: Callable[[Any, Numerics, Rng], Arguments]
    exact: bool = False
    everywhere: bool = False  # like an operation's first probe, it runs at every shape
    poisons: bool = False  # it plants a NaN that must reach the result, which a contract may waive
    underflows: bool = False  # it has an amax so small that a scale is subnormal
    applies: Callable[[Tape], bool] = lambda tape: True  # whether a formula has the steps that it is for


class Formula(Protocol):
    """The source of the tapes that define an operation."""

    settings: set[str]  # the keys of a contract that it reads
    harmless: tuple[str, ...]  # the mutants that its author says are no faults
    scale_rules: tuple[str, ...]  # the rules for a block's scale, of which a kernel must keep to one

    def trace(self, operands: Sequence[Any], numerics: Numerics) -> Tape:
        """Gives the tape that holds for these arrays and numbers."""

    def at(self, shape: Shape, numerics: Numerics) -> Tape:
        """Gives the tape for typical operands of this shape."""

    def kernels(self, numerics: Numerics) -> list[tuple[Any, str, Callable[..., Any]]]:
        """Gives the faulty and sound kernels that its author added, each after its kind and name."""

    def inputs(self) -> str:
        """Gives a text of all that decides the operands of its cases, which goes into a digest."""


@dataclass(frozen=True)
class Operation:
    """All that the run loop knows of what a kernel computes."""

    name: str
    shape: type[Shape]
    from_bank: Callable[[Bank, Draw, Any, Numerics], Operands]
    expect: Callable[[Arguments, Numerics], Reference]
    # The first runs at every shape and carries the behaviour checks; the others run once for each dtype.
    probes: tuple[Probe, ...]
    formula: Formula = field(kw_only=True)
    quantization: Callable[[Operands, Reference, Numerics], Quantization] | None = None
    in_place: tuple[str, ...] = ()
    also_returns: bool = False  # it has results beside those operands, and they come first among its outputs
    keeps_strides: bool = False  # a kernel gets every case's arrays with their strides, and not contiguous
    drafts: bool = True  # its operands are first built whole in float64, which takes memory
    sums: bool = False  # it has an accumulator
    fp8: bool = True  # it has an FP8 format
    takes_amax: bool = False  # it computes a scale from the largest magnitude of a group
    variants: tuple[str, ...] = ()
    shapes_of_variants: Mapping[str, type[Shape]] = field(default_factory=dict)  # in place of `shape`
    forms: Mapping[str, "Operation"] = field(default_factory=dict)  # by variant, if its signature differs
    # For each operand, the axes along which slices may be zeroed while every probe stays valid and as exact.
    zeroable: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Each turns sound arguments into ones that a kernel must refuse, with the key in its message.
    refusals: Mapping[str, Callable[[Arguments], Arguments]] = field(default_factory=dict)
    like_result: tuple[str, ...] = ()  # the operands of the result's shape and dtype, which could be `out`
    swept: str | None = None  # the name of the probe that the sweep runs, if that is not the first
    spread_over_rows: tuple[str, ...] = ()  # the probes that are drawn several times if `m` is small
    for_behaviour: Probe | None = None  # gives the operands of the behaviour checks in place of the first
    faults: str | None = None  # MODULE:FUNCTION in kernels/_mutants, for the faults that are not derived

    @property
    def swept_probe(self) -> str:
        return self.swept or self.probes[0].name

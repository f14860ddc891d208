"""A contract, with every key resolved."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from kernelproof.operations._operation import Numerics, Operation, Shape

MOST_CASES = 99_999
_T = TypeVar("_T")
_Table = TypeVar("_Table")
Layout = Literal["contiguous", "padded", "stepped", "transposed", "broadcast", "unaligned"]
Ceiling = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Cosine = Annotated[float, Field(gt=-1, le=1)]
Decibels = Annotated[float, Field(allow_inf_nan=False)]
# It takes a value or a table, and reports errors only for the one that was written. Blank tags stay unseen.
Either = Annotated[
    Annotated[_T, Tag("")] | Annotated[_Table, Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, dict | BaseModel) else ""),
]
# A limit is one number, or a table with a number for each input dtype.
ByDtype = Either[_T, dict[str, _T]]


class TomlTable(BaseModel):
    """A table of a user's file, which takes no unknown key and converts no value."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class MeasuredAccumulator(TomlTable):
    """The coefficients of an accumulator's model."""

    rounding: Annotated[float, Field(gt=0, le=1e6)]
    truncation: Annotated[float, Field(ge=0, le=1e6)]
    bits: Annotated[int, Field(ge=8, le=24)] = 24
    run: Annotated[int, Field(ge=16)] | None = None
    architecture: str | None = None


class Limits(TomlTable):
    max_rrmse: ByDtype[Ceiling] | None = None
    max_nmse: ByDtype[Ceiling] | None = None
    min_cosine: ByDtype[Cosine] | None = None
    min_snr_db: ByDtype[Decibels] | None = None

    def limits(self, dtype: str | None) -> dict[str, float]:
        """Gives the numeric keys that are stated, for one input dtype."""
        stated = self.model_dump(exclude_none=True, exclude={"accumulator"})
        return {
            key: value[dtype] if isinstance(value, dict) else value
            for key, value in stated.items()
            if not isinstance(value, bool)
        }


class ImplementationLimits(Limits):
    rtol: ByDtype[Ceiling] | None = None
    atol: ByDtype[Ceiling] | None = None
    max_code_distance: ByDtype[Annotated[int, Field(ge=0)]] | None = None
    byte_identical: bool = False
    accumulator: Either[str, MeasuredAccumulator] | None = None
    excuse_inside_envelope: bool = False


class QuantizationLimits(Limits):
    max_weight_rrmse: Ceiling | None = None


@dataclass(frozen=True)
class Contract:
    name: str
    source: str  # what names it on a command line
    lineage: tuple[str, ...]  # the built-in contracts that it is or extends, nearest first
    stated: dict[str, Any]  # every key after `extends` is resolved
    digest: str  # of those keys
    summary: str
    kernels: tuple[str, ...]  # the built-in ones that are held to it when no kernel is named
    operation: Operation
    numerics: Numerics
    cases: int
    shapes: tuple[Shape, ...]
    probe_shapes: tuple[Shape, ...]
    interpreter_shapes: tuple[Shape, ...]
    large_shapes: tuple[Shape, ...]
    refuses: tuple[str, ...]
    deterministic: bool
    out_may_be: str | None
    implementation: ImplementationLimits
    quantization: QuantizationLimits
    is_own: bool = True  # its operation is a user's, even if a built-in one has that name
    unasked: bool = False  # nobody named it or declared it, and only built-in kernels are held to it

    @property
    def choice(self) -> str | None:
        """Gives ARCHITECTURE-NAME of the one binary or tile of AITER's that it pins."""
        return self.stated.get("choice")

    @property
    def sweep(self) -> bool | dict[str, int]:
        """Gives True to require every size of the sweep, False to run none, or a table of largest sizes."""
        return self.stated.get("sweep", {})

    @property
    def layouts(self) -> tuple[Layout, ...] | None:
        """Gives the layouts that a kernel must take. With None, every layout is passed and may be refused."""
        return tuple(self.stated["layouts"]) if "layouts" in self.stated else None

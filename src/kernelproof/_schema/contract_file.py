"""The keys of a contract file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

import kernelproof
from kernelproof._model.contract import (
    MOST_CASES,
    Either,
    ImplementationLimits,
    Layout,
    QuantizationLimits,
    TomlTable,
)
from kernelproof.oracles._scales import MOST_FLOOR

BUILTIN_FOLDER = (Path(kernelproof.__file__).parent / "contracts").resolve()
_MOST_SHAPES = 1000
_Name = Annotated[str, Field(pattern=r"^[\w-]+$")]
_Shapes = Annotated[list[dict[str, Any]], Field(max_length=_MOST_SHAPES)]


class ContractFile(TomlTable):
    """The keys of a file, or of one of its variants. Those left out may come from its parent."""

    extends: str | None = None
    operation: str | None = None
    summary: str = ""
    kernels: list[str] = Field(default=["torch", "triton", "scaled-mm"])
    format: Literal["e4m3", "e4m3fnuz"] | None = None
    variant: str | None = None
    choice: Annotated[str, Field(pattern=r"^gfx(942|950)-[\w-]+$")] | None = None
    largest: Annotated[float, Field(gt=0)] | None = None
    amax_floor: Annotated[float, Field(gt=0, le=MOST_FLOOR)] | None = None
    scale_rule: str | None = None
    ties: Literal["even", "away", "toward-zero", "either"] | None = None
    cases: Annotated[int, Field(ge=1, le=MOST_CASES)] = 24
    shapes: Annotated[_Shapes, Field(min_length=1)] | None = None
    probe_shapes: _Shapes = Field(default_factory=list)
    interpreter_shapes: _Shapes = Field(default_factory=list)
    large_shapes: _Shapes = Field(default_factory=list)
    probes: Annotated[list[str], Field(min_length=1)] | None = None
    layouts: Annotated[list[Layout], Field(min_length=1)] | None = None
    sweep: Either[bool, dict[str, Annotated[int, Field(ge=0)]]] | None = None
    refuses: list[str] = Field(default_factory=list)
    propagates_nan: bool = True
    deterministic: bool = True
    out_may_be: str | None = None
    implementation: ImplementationLimits = ImplementationLimits()
    quantization: QuantizationLimits = QuantizationLimits()
    variants: dict[_Name, dict[str, Any]] = Field(default_factory=dict)  # each has these same keys

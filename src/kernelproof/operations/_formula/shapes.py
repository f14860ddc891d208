"""The entries of `shapes` for an operation that a formula defines."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, create_model, model_validator

from .._operation import Shape, Size
from .integers import limit_of
from .operands import Signature, Sizes

_USUAL = (272, 320)  # rows and columns of a probe's matrix, where a shape leaves them to the bank


class _Named(Shape):
    """A shape with one size for each dimension that a signature names."""

    signature: ClassVar[Signature]

    @model_validator(mode="after")
    def _indices_fit(self) -> Self:
        for name, each in self.signature.integers.items():
            sizes = sizes_of(self.complete())
            if each.distinct and (count := each.shape(sizes)[-1]) > (limit := limit_of(each, sizes)):
                raise ValueError(f"{name} cannot hold {count} distinct indices below {limit}")
        return self

    @property
    def batched(self) -> bool:
        first = next(iter(self.signature.operands.values()))
        return not first.is_integer and first.shape(sizes_of(self.complete()))[0] > 1

    @property
    def token_counts(self) -> tuple[str, ...]:
        """Gives the first dimension of a batch of activations, unless weights have it too."""
        tensors = self.signature.tensors.values()
        fixed = {name for each in tensors if each.role == "weights" for name in each.dims}
        batches = [*(each for each in tensors if len(each.dims) > 1), *self.signature.integers.values()]
        firsts = (each.dims[0] for each in batches)
        return tuple(name for name in firsts if isinstance(name, str) and name not in fixed)

    @property
    def left_to_the_bank(self) -> tuple[str, ...]:
        return self.signature.left_to_the_bank

    def complete(self) -> Shape:
        sizes = {}
        for name, usual in zip(self.signature.left_to_the_bank, _USUAL, strict=False):
            step = self.signature.multiple_of.get(name, 1)
            sizes[name] = getattr(self, name) or -(-usual // step) * step
        return self.model_copy(update=sizes)

    def elements(self) -> int:
        shapes = {
            name: each.shape(sizes_of(self.complete())) for name, each in self.signature.tensors.items()
        }
        first, *others = shapes
        products = [
            math.prod(shapes[first][:-1]) * shapes[each][-2]
            for each in others
            if each in self.signature.matrices
        ]
        return max([*map(math.prod, shapes.values()), *products])

    def terms(self) -> int:
        return math.prod(sizes_of(self.complete()).values()) if self.signature.matrices else self.elements()


def shape_model(signature: Signature, order: Sequence[str] = (), required: bool = False) -> type[Shape]:
    """Makes the class of shapes. `order` is that in a case's id, and `required` leaves none to the bank."""
    fields: dict[str, Any] = {}
    for name in order or signature.dims:
        if hasattr(_Named, name) or name in ("signature", "dtype") or name.startswith("_"):
            raise ValueError(f"a dimension cannot be named {name!r}")
        size: Any = Annotated[Size, Field(multiple_of=signature.multiple_of.get(name, 1))]
        fields[name] = (
            (size | None, None) if name in signature.left_to_the_bank and not required else (size, ...)
        )
    model = create_model("Shape", __base__=_Named, **fields)
    model.signature = signature
    return model


def sizes_of(shape: Shape) -> Sizes:
    return shape.model_dump(exclude_none=True)

"""The shapes of the operations that take a weight matrix."""

from typing import Annotated

from pydantic import Field

from ._operation import Shape, Size

GroupedSize = Annotated[Size, Field(multiple_of=64)]


class _WithWeights(Shape):
    """Without `n` or `k`, a bank case takes its matrix's own."""

    @property
    def left_to_the_bank(self) -> tuple[str, ...]:
        return "n", "k"

    def complete(self) -> Shape:
        return self.model_copy(update={"n": 272, "k": 320} | self.model_dump(exclude_none=True))


class Matrix(_WithWeights):
    n: Size | None = None
    k: Size | None = None

    def elements(self) -> int:
        return (self.n or 1) * (self.k or 1)


class GroupedMatrix(Matrix):
    k: GroupedSize | None = None


class Product(_WithWeights):
    m: Size
    n: Size | None = None
    k: Size | None = None

    @property
    def batched(self) -> bool:
        return self.m > 1

    def elements(self) -> int:
        sides = sorted((self.m, self.n or 1, self.k or 1))
        return sides[1] * sides[2]

    def terms(self) -> int:
        return self.m * (self.n or 1) * (self.k or 1)


class GroupedProduct(Product):
    k: GroupedSize | None = None


class FixedProduct(Product):
    n: Size
    k: Size


class FixedGroupedProduct(FixedProduct):
    k: GroupedSize

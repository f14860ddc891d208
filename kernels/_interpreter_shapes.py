"""Quicker constructors. Each operation makes several types and tensors, whose shapes Triton checks anew."""

from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl


def _remembering(
    initialize: Callable[..., None], key: Callable[..., Hashable], own: Callable[..., dict[str, Any]]
) -> Callable[..., None]:
    """Copies the attributes of an earlier object with this key, but for its `own` ones."""
    made: dict[Hashable, dict[str, Any]] = {}

    def copy(self: Any, *args: Any, **kwargs: Any) -> None:
        known, attributes = key(*args, **kwargs), own(*args, **kwargs)
        if known in made:
            vars(self).update(made[known], **attributes)
        else:
            initialize(self, *args, **kwargs)
            made[known] = vars(self) | dict.fromkeys(attributes)

    return copy


def _sizes(shape: Any) -> list[Any]:
    return [getattr(size, "value", size) for size in getattr(shape, "values", shape)]


CONSTRUCTORS = {
    tl.block_type: _remembering(
        tl.block_type.__init__,
        lambda element_ty, shape: (element_ty.name, *_sizes(shape)),
        lambda element_ty, shape: {"element_ty": element_ty},
    ),
    tl.tensor: _remembering(
        tl.tensor.__init__,
        lambda handle, type: type.name if type.is_block() else None,
        lambda handle, type: {"handle": handle, "type": type, "dtype": type.scalar},
    ),
}

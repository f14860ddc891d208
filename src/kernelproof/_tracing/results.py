"""The tensors among what a function returns."""

from dataclasses import is_dataclass
from typing import Any

import torch


def tensors_in(returned: Any) -> list[torch.Tensor]:
    """Gives the tensors in nested tuples, lists, dicts and dataclasses. A number counts, but not None."""
    if returned is None:
        return []
    if isinstance(returned, torch.Tensor):
        return [returned]
    if isinstance(returned, bool | int | float):
        return [torch.tensor(returned)]
    if isinstance(returned, dict):
        returned = [returned[key] for key in sorted(returned, key=str)]
    elif is_dataclass(returned):
        returned = list(vars(returned).values())
    if not isinstance(returned, tuple | list):
        raise TypeError(f"it returned {type(returned).__name__}, and not tensors")
    return [tensor for each in returned for tensor in tensors_in(each)]

"""Noticing writes to a tensor's memory through any of its aliases, without reading that memory.

Torch's version counter misses `tensor.data` and most other aliases. But a storage can be marked as
copy-on-write, and torch clears that mark whenever it hands out a pointer that could write. A storage with no
other owner is not copied then, so it keeps its address.
"""

from functools import partial
from weakref import WeakValueDictionary, ref

from torch import Tensor, UntypedStorage
from torch._C import _data_address, _is_cow_tensor, _storage_address  # type: ignore[attr-defined]


class _Marking:
    """A token for one marking of a storage, so that a watcher cannot hide a write from another."""


_markings: WeakValueDictionary[int, _Marking] = WeakValueDictionary()  # the latest, by storage


class WriteWatch:
    """Tells whether a tensor can have been written since this was made."""

    def __init__(self, tensor: Tensor) -> None:
        self._marking = _marking(tensor) or _mark(tensor)

    def is_untouched(self, tensor: Tensor) -> bool:
        return self._marking is not None and self._marking is _marking(tensor)


def address(tensor: Tensor) -> int:
    """Gives the tensor's `data_ptr()`, which itself would count as a possible write."""
    return _data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def storage_id(tensor: Tensor) -> int:
    return _storage_address(tensor)


def _marking(tensor: Tensor) -> _Marking | None:
    return _markings.get(storage_id(tensor)) if _is_cow_tensor(tensor) else None


def _mark(tensor: Tensor) -> _Marking | None:
    """Gives a new token, or None for memory that can be written from outside torch."""
    if not tensor.untyped_storage().resizable():  # NumPy, or another owner, has a pointer to it
        return None
    try:
        tensor.detach()._lazy_clone()
    except RuntimeError:  # it is not from torch's usual allocator, as a shared mapping is not
        return None
    storage = tensor.untyped_storage()
    vars(storage)["resize_"] = partial(_resize, ref(storage))
    _markings[storage_id(tensor)] = marking = _Marking()
    return marking


def _resize(weak: ref[UntypedStorage], size: int) -> UntypedStorage:
    """Clears the mark first. Torch 2.13 can never write again to a storage that was resized with it."""
    storage = weak()
    assert storage is not None
    storage.data_ptr()
    return UntypedStorage.resize_(storage, size)

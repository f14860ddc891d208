"""Loads, stores and atomics on global memory, through pointers and buffer descriptors, and on scratch."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..errors import Fault
from ..memory import GlobalMemory, Update, gather, item_type, scatter
from ..syntax import M0, Instruction, Operand
from ..waves import LANE, LANES, Waves, constant
from . import lds, narrow_swaps
from .operands import I32, I64, destination, dwords, pair, plain, stacked, typed, word
from .table import Step, define
from .transfers import (
    ATOMICS,
    FLOAT_ATOMICS,
    both,
    chosen,
    compare_and_swap,
    from_registers,
    half_of,
    spread,
    to_registers,
)

# Gives each lane's address, and the bytes that a descriptor allows from there on (None if that is enough).
Addresses = Callable[[Waves], tuple[np.ndarray, np.ndarray | None]]
_DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOADS = _DWORDS | {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2}
_LOADS |= {
    f"{name}{half}": size
    for name, size in (("ubyte", 1), ("sbyte", 1), ("short", 2))
    for half in ("_d16", "_d16_hi")
}
_STORES = _DWORDS | {"byte": 1, "short": 2, "byte_d16_hi": 1, "short_d16_hi": 2}


def _pointer(instruction: Instruction, operands: list[Operand], size: int) -> Addresses:
    """Adds up a pair of vector registers, or a scalar base and a vector offset."""
    vector, *rest = map(plain, operands)
    offset = instruction.take("offset", 0)
    if not rest or rest[0].text == "off":
        address = typed(vector, I64)
        return lambda waves: (address(waves) + offset if offset else address(waves), None)
    base, step = typed(rest[0], I64), word(vector)
    return lambda waves: (base(waves) + offset + step(waves), None)


def _buffer(instruction: Instruction, operands: list[Operand], size: int) -> Addresses:
    """Gives the addresses. On gfx950 the scalar offset counts in the range check, despite the manual."""
    vector, descriptor, scalar = map(plain, operands)
    indexed, has_offset = bool(instruction.take("idxen")), instruction.take("offen")
    fields, skip = [word(descriptor, index) for index in range(4)], word(scalar)
    fixed = constant(instruction.take("offset", 0))
    index = word(vector) if indexed else None
    own = word(vector, int(indexed)) if has_offset else None

    def addresses(waves: Waves) -> tuple[np.ndarray, np.ndarray | None]:
        low, high, records, flags = (field(waves) for field in fields)
        if (high >> 31 | flags >> 23 & 1).any():
            raise instruction.unsupported("a swizzled buffer")
        offset = (own(waves) + fixed if own else fixed) + skip(waves).astype(I64)
        address = pair(low, high & 0xFFFF).view(I64) + offset
        if index:
            stride = (high >> 16 & 0x3FFF).astype(I64)
            return address + stride * index(waves), np.where(index(waves) < records, size, 0)
        fits = int(offset.max()) + size <= records.min()
        return address, None if fits else records - offset

    return addresses


def _scratch(instruction: Instruction, operands: list[Operand], size: int) -> Addresses:
    offset = constant(instruction.take("offset", 0))
    parts = [word(plain(each)) for each in operands if each.text != "off"]

    def addresses(waves: Waves) -> tuple[np.ndarray, None]:
        scratch, private = waves.batch.scratch, sum((part(waves) for part in parts), offset).astype(I64)
        outside = both(waves.active, private + size > scratch.size)
        if outside is not None and outside.any():
            raise Fault(f"went past the {scratch.size} bytes of a thread's private memory")
        threads = (
            waves.groups.reshape(-1, 1, 1) * scratch.threads + waves.wave_ids.reshape(-1, 1) * LANES + LANE
        )
        return threads * scratch.size + private, None

    return addresses


_ADDRESSING = {"buffer": _buffer, "global": _pointer, "flat": _pointer, "scratch": _scratch}


class _MemoryAccess:
    """How one instruction addresses memory. A buffer's range check applies to each dword of an item."""

    def __init__(self, instruction: Instruction, operands: list[Operand], size: int) -> None:
        space = instruction.name.partition("_")[0]
        self.size, self._is_scratch = size, space == "scratch"
        self.addresses = _ADDRESSING[space](instruction, operands, size)
        self._is_coherent, self._precedes_swap = bool(instruction.take("sc1")), instruction.precedes_swap
        instruction.take("sc0")
        instruction.take("nt")

    def load(self, waves: Waves) -> np.ndarray:
        waves.polls |= self._is_coherent
        address, room = self.addresses(waves)
        if not self._is_cut(room):
            return self._load(waves, address, self.lanes(waves, room, self.size), self.size)
        parts = [
            self._load(waves, address + i, self.lanes(waves, room, i + 4), 4) for i in range(0, self.size, 4)
        ]
        return stacked(parts).view(item_type(self.size))[..., 0]

    def store(self, waves: Waves, items: np.ndarray) -> None:
        address, room = self.addresses(waves)
        for index, part in enumerate(dwords(items) if self._is_cut(room) else [items]):
            lanes = self.lanes(waves, room, 4 * index + part.itemsize)
            places, values = chosen(address + 4 * index, lanes, waves.shape), chosen(part, lanes, waves.shape)
            if self._is_scratch:
                scatter(waves.batch.scratch.data, places, values)
            else:
                waves.batch.memory.store(places, values)

    @staticmethod
    def lanes(waves: Waves, room: np.ndarray | None, needed: int) -> np.ndarray | None:
        return both(waves.active, None if room is None else room >= needed)

    def _is_cut(self, room: np.ndarray | None) -> bool:
        """Says whether the buffer ends inside some lane's item of several dwords."""
        return room is not None and self.size > 4 and bool(((room > 0) & (room < self.size)).any())

    def _load(self, waves: Waves, address: np.ndarray, lanes: np.ndarray | None, size: int) -> np.ndarray:
        shape = address.shape if lanes is None else np.broadcast(address, lanes).shape
        places = chosen(address, lanes, shape)
        if self._is_scratch:
            return spread(gather(waves.batch.scratch.data, places, size), lanes, shape)
        if self._precedes_swap:
            return spread(narrow_swaps.load_before_swap(waves.batch.memory, places), lanes, shape)
        return spread(waves.batch.memory.load(places, size), lanes, shape)


def _load(size: int, instruction: Instruction) -> Step:
    if "_lds_" in instruction.name or instruction.take("lds"):
        return _load_into_lds(size, instruction)
    target, *operands = instruction.operands
    access = _MemoryAccess(instruction, operands, size)
    signed = "_sbyte" in instruction.name or "_sshort" in instruction.name
    write = to_registers(target, size, signed, half_of(instruction.name))
    return lambda waves: write(waves, access.load(waves))


def _load_into_lds(size: int, instruction: Instruction) -> Step:
    """Loads the lanes' items side by side from the address in M0, each into at least a dword."""
    if "_sbyte" in instruction.name or "_sshort" in instruction.name or "_d16" in instruction.name:
        raise instruction.unsupported("this size of a load into LDS")
    places = instruction.modifiers.get("offset", 0) + LANE * (16 if size > 4 else 4)
    access = _MemoryAccess(instruction, instruction.operands, size)

    def step(waves: Waves) -> None:
        items = access.load(waves)
        items = items if size >= 4 else items.astype(np.uint32)
        lds.write(waves, (waves.scalars[M0] & 0x3FFFF) + places, items)

    return step


def _split_data(instruction: Instruction, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    """Gives the operand with the data, and those with the address."""
    place = 0 if instruction.name.startswith("buffer") else 1
    return operands[place], operands[:place] + operands[place + 1 :]


def _store(size: int, instruction: Instruction) -> Step:
    source, operands = _split_data(instruction, instruction.operands)
    access, fetch = (
        _MemoryAccess(instruction, operands, size),
        from_registers(source, size, half_of(instruction.name)),
    )
    return lambda waves: access.store(waves, fetch(waves))


def _atomic(update: Update, size: int, instruction: Instruction) -> Step:
    returns = "sc0" in instruction.modifiers
    has_target = returns and not instruction.name.startswith("buffer")
    source, operands = _split_data(instruction, instruction.operands[has_target:])
    access, fetch = _MemoryAccess(instruction, operands, size), from_registers(source, 4 * source.count)
    first = instruction.operands[0]
    write = destination(Operand(first.text, first.kind, first.value, size // 4))

    def step(waves: Waves) -> None:
        address, room = access.addresses(waves)
        lanes = access.lanes(waves, room, size)
        places, data = chosen(address, lanes, waves.shape), chosen(fetch(waves), lanes, waves.shape)
        if update is compare_and_swap and size == 4:
            found = narrow_swaps.swap(waves.batch.memory, places, data)
        else:
            found = waves.batch.memory.update(places, size, data, update)
        if returns:
            waves.polls = True
            write(waves, spread(found, lanes, waves.shape))

    return step


def _scalar_load(size: int, instruction: Instruction) -> Step:
    target, pointer, offset = map(plain, instruction.operands)
    write, base, step = destination(target), typed(pointer, I64), typed(offset, I32)
    fixed = instruction.take("offset", 0)
    if offset.kind == "scalar":  # a register's offset is unsigned, and a constant's is signed
        step = word(offset)
    load = (
        narrow_swaps.load_before_swap if instruction.precedes_swap else partial(GlobalMemory.load, size=size)
    )
    return lambda waves: write(waves, load(waves.batch.memory, base(waves) + fixed + step(waves) & ~3))


for _space in _ADDRESSING:
    for _name, _size in _LOADS.items():
        define(f"{_space}_load_{_name}", partial(_load, _size))
    for _name, _size in _STORES.items():
        define(f"{_space}_store_{_name}", partial(_store, _size))
for _space in ("buffer", "global", "flat"):
    for _name, _update in (ATOMICS | {"cmpswap": compare_and_swap}).items():
        define(f"{_space}_atomic_{_name}", partial(_atomic, _update, 4))
        define(f"{_space}_atomic_{_name}_x2", partial(_atomic, _update, 8))
    for _name, _update in FLOAT_ATOMICS.items():
        define(f"{_space}_atomic_{_name}", partial(_atomic, _update, 8 if _name.endswith("64") else 4))
for _name in ("ubyte", "ushort", "dword", "dwordx3", "dwordx4"):
    define(f"global_load_lds_{_name}", partial(_load, _LOADS[_name]))
for _name, _size in (_DWORDS | {"dwordx8": 32, "dwordx16": 64}).items():
    if _size != 12:
        define(f"s_load_{_name}", partial(_scalar_load, _size))

"""Instructions on a workgroup's shared memory."""

from functools import partial

import numpy as np

from ..memory import Update, item_type, update_in_turn
from ..shared_memory import LdsAccess, access
from ..syntax import Instruction, Operand
from ..waves import LANES, Waves, constant
from .formats import packed, unpacked
from .operands import Read, destination, plain, stacked, word
from .table import Step, define
from .transfers import (
    ATOMICS,
    FLOAT_ATOMICS,
    chosen,
    compare_and_swap,
    from_registers,
    half_of,
    spread,
    to_registers,
)


def _access(waves: Waves, addresses: np.ndarray, size: int) -> LdsAccess:
    return access(addresses, waves.active, waves.wave_ids, size, waves.batch.lds.size)


def read(waves: Waves, addresses: np.ndarray, size: int) -> np.ndarray:
    return waves.batch.lds.read(waves.groups, _access(waves, addresses, size))


def write(waves: Waves, addresses: np.ndarray, items: np.ndarray) -> None:
    items = items if items.shape == waves.shape else np.broadcast_to(items, waves.shape)
    waves.batch.lds.write(waves.groups, _access(waves, addresses, items.itemsize), items)


def _addresses(instruction: Instruction, operand: Operand, size: int) -> list[Read]:
    """Gives one address for each lane, or two for the forms with a 2, whose offsets count items."""
    base, form = word(plain(operand)), instruction.name.split("_")[1]
    if "2" in form:
        unit = size * (LANES if form.endswith("st64") else 1)
        offsets = [unit * instruction.take(name, 0) for name in ("offset0", "offset1")]
    else:
        offsets = [instruction.take("offset", 0)]
    return [
        partial(lambda offset, waves: base(waves) + offset, constant(each)) if each else base
        for each in offsets
    ]


def _read(size: int, signed: bool, instruction: Instruction) -> Step:
    target, address = instruction.operands
    places = _addresses(instruction, address, size)
    count = target.count // len(places)
    targets = [Operand(target.text, "vector", target.value + count * i, count) for i in range(len(places))]
    writes = [to_registers(each, size, signed, half_of(instruction.name)) for each in targets]

    def step(waves: Waves) -> None:
        for put, items in zip(writes, [read(waves, place(waves), size) for place in places], strict=True):
            put(waves, items)

    return step


def _write(size: int, instruction: Instruction) -> Step:
    address, *sources = instruction.operands
    places = _addresses(instruction, address, size)
    fetches = [from_registers(each, size, half_of(instruction.name)) for each in sources]

    def step(waves: Waves) -> None:
        for place, fetch in zip(places, fetches, strict=True):
            write(waves, place(waves), fetch(waves))

    return step


def _read_transposed(width: int, instruction: Instruction) -> Step:
    """Reads a tile of 16 columns for each 16 lanes, row by row, and gives each lane one column."""
    target, address = instruction.operands
    (place,), put = _addresses(instruction, address, 8), destination(target)

    def step(waves: Waves) -> None:
        if waves.active is not None and (waves.active.any(axis=2) != waves.active.all(axis=2)).any():
            raise instruction.unsupported("a wave with inactive lanes")
        items = read(waves, place(waves), 8)
        elements = unpacked(items, width) if width < 8 else items.view(item_type(width // 8))
        columns = np.ascontiguousarray(elements.reshape(-1, 64 // width, 16).swapaxes(1, 2))
        put(waves, (packed(columns, width) if width < 8 else columns).view(item_type(8)).reshape(waves.shape))

    return step


def _atomic(update: Update, size: int, instruction: Instruction) -> Step:
    returns = "_rtn_" in instruction.name
    address, *sources = instruction.operands[returns:]
    (place,), put = _addresses(instruction, address, size), destination(instruction.operands[0])
    numbers = [plain(each).value + index for each in reversed(sources) for index in range(size // 4)]

    def step(waves: Waves) -> None:
        lds = waves.batch.lds
        lds.contended, waves.polls = True, waves.polls or returns
        data = stacked([waves.vectors[each] for each in numbers], waves.shape).view(
            item_type(4 * len(numbers))
        )
        where = _access(waves, place(waves), size)
        offsets, lanes = lds.offsets(waves.groups, where), where.lanes
        found = update_in_turn(lds.data, offsets, size, chosen(data[..., 0], lanes, waves.shape), update)
        if returns:
            put(waves, spread(found, lanes, waves.shape))

    return step


for _bits in (32, 64, 96, 128):
    define(f"ds_read_b{_bits}", partial(_read, _bits // 8, False))
for _bits in (8, 16, 32, 64, 96, 128):
    define(f"ds_write_b{_bits}", partial(_write, _bits // 8))
for _bits in (8, 16):
    for _half in ("", "_d16", "_d16_hi"):
        define(f"ds_read_u{_bits}{_half}", partial(_read, _bits // 8, False))
    define(f"ds_read_i{_bits}", partial(_read, _bits // 8, True))
    define(f"ds_write_b{_bits}_d16_hi", partial(_write, _bits // 8))
for _bits in (4, 8, 16):
    define(f"ds_read_b64_tr_b{_bits}", partial(_read_transposed, _bits))
for _name in ("f16", "bf16"):
    for _form in ("add", "add_rtn"):
        define(f"ds_pk_{_form}_{_name}", partial(_atomic, FLOAT_ATOMICS[f"pk_add_{_name}"], 4))
for _bits in (32, 64):
    for _form in ("2", "2st64"):
        define(f"ds_read{_form}_b{_bits}", partial(_read, _bits // 8, False))
        define(f"ds_write{_form}_b{_bits}", partial(_write, _bits // 8))
    _updates = {
        **{f"{name}_u": ATOMICS[name] for name in ("add", "sub", "inc", "dec")},
        **{f"{name}_b": ATOMICS[name] for name in ("and", "or", "xor")},
        **{f"{name}_u": ATOMICS[f"u{name}"] for name in ("min", "max")},
        **{f"{name}_i": ATOMICS[f"s{name}"] for name in ("min", "max")},
        "add_f": FLOAT_ATOMICS["add_f32"],
        "cmpst_b": compare_and_swap,
    }
    for _name, _update in _updates.items():
        for _spelling in (_name, _name.replace("_", "_rtn_")):
            define(f"ds_{_spelling}{_bits}", partial(_atomic, _update, _bits // 8))
    define(f"ds_wrxchg_rtn_b{_bits}", partial(_atomic, ATOMICS["swap"], _bits // 8))

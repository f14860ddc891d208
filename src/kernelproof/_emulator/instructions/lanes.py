"""Moving values between lanes, and between the vector and the scalar registers."""

import numpy as np

from ..syntax import Instruction
from ..waves import LANE, LANES, Waves, collapsed, in_every_lane
from .operands import U32, destination, plain, word
from .table import Step, instruction


def _from_lanes(value: np.ndarray, sources: np.ndarray) -> np.ndarray:
    if value.shape[2] == 1:
        return value
    if sources.shape[:2] == (1, 1):
        return value.take(sources[0, 0], axis=2)
    return np.take_along_axis(value, sources.astype(np.intp), axis=2)


def _from_active_lanes(waves: Waves, value: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Reads from other lanes, of which an inactive one gives zero."""
    return _from_lanes(value if waves.active is None else value * waves.active, sources)


@instruction("v_readlane_b32", "v_readfirstlane_b32")
def _read_lane(instruction: Instruction) -> Step:
    target, source, *lane = instruction.operands
    write, read, named = destination(target), word(plain(source)), [word(plain(each)) for each in lane]

    def step(waves: Waves) -> None:
        if named:
            place = named[0](waves) % LANES
        else:
            place = LANE[..., :1] if waves.active is None else waves.active.argmax(axis=2, keepdims=True)
        write(waves, collapsed(_from_lanes(read(waves), place)))

    return step


@instruction("v_writelane_b32")
def _write_lane(instruction: Instruction) -> Step:
    target, source, lane = map(plain, instruction.operands)
    read, place, number = word(source), word(lane), target.value

    def step(waves: Waves) -> None:
        waves.vectors[number] = np.where(place(waves) % LANES == LANE, read(waves), waves.vectors[number])

    return step


@instruction("v_swap_b32")
def _swap(instruction: Instruction) -> Step:
    a, b = (plain(each).value for each in instruction.operands)

    def step(waves: Waves) -> None:
        first, second = waves.vectors[a], waves.vectors[b]
        waves.write(a, second)
        waves.write(b, first)

    return step


@instruction("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def _swap_rows(instruction: Instruction) -> Step:
    """Swaps the odd rows of the first register with the even rows of the second."""
    a, b = (plain(each).value for each in instruction.operands)
    row = 16 if "16" in instruction.name else 32
    is_odd = (LANE & row) != 0

    def step(waves: Waves) -> None:
        if waves.active is not None and (waves.active != _from_lanes(waves.active, LANE ^ row)).any():
            raise instruction.unsupported("a swap between an active and an inactive lane")
        first, second = waves.vectors[a], waves.vectors[b]
        waves.write(a, np.where(is_odd, _from_lanes(second, LANE ^ row), first))
        waves.write(b, np.where(is_odd, second, _from_lanes(first, LANE ^ row)))

    return step


@instruction("ds_swizzle_b32")
def _swizzle(instruction: Instruction) -> Step:
    target, source = instruction.operands
    pattern, write, read = instruction.immediate, destination(target), word(source)
    instruction.take("offset")
    if pattern >= 0xE000:
        raise instruction.unsupported("the FFT swizzle")
    if pattern >= 0xC000:
        count, kept = (pattern >> 5 & 31) * (-1 if pattern & 0x400 else 1), pattern & 31 | 32
        sources = LANE & kept | (LANE + count) & 63 & ~kept
    elif pattern & 0x8000:
        sources = LANE & ~3 | pattern >> 2 * (LANE & 3) & 3
    else:
        sources = LANE & 32 | (LANE & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10 & 31
    return lambda waves: write(waves, _from_active_lanes(waves, read(waves), sources))


@instruction("ds_bpermute_b32", "ds_permute_b32")
def _permute(instruction: Instruction) -> Step:
    """Moves values between lanes. The address names the lane to read from, or else to send to."""
    target, address, source = instruction.operands
    write, place, read = destination(target), word(address), word(source)
    offset = instruction.take("offset", 0)

    def pull(waves: Waves) -> None:
        write(waves, _from_active_lanes(waves, read(waves), (place(waves) + offset >> 2) % LANES))

    def push(waves: Waves) -> None:
        places = in_every_lane((place(waves) + offset >> 2) % LANES)
        places = places if waves.active is None else np.where(waves.active, places, LANES)
        places, values = np.broadcast_arrays(places, read(waves))
        received = np.zeros((*places.shape[:2], LANES + 1), U32)
        np.put_along_axis(received, places.astype(np.intp), values, axis=2)
        write(waves, received[..., :LANES])

    return pull if "bpermute" in instruction.name else push

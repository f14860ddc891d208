"""Launching a kernel: its arguments, its first registers, and its workgroups in batches."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .code_object import IMAGE_ADDRESS, CodeObject, KernelDescriptor
from .errors import StrayAccess, Unsupported
from .memory import HOST_SERVICES, GlobalMemory, Region, Scratch
from .program import program_of
from .scheduler import STEP_COST, Order, Scheduler
from .shared_memory import Lds
from .syntax import EXEC
from .waves import LANES, Batch, Rounding, Waves, collapsed, constant

LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}
_LDS_GRANULE = {"gfx942": 512, "gfx950": 1280}
_ARGUMENTS_ADDRESS, _PACKET_ADDRESS = 0x9200_0000_0000, 0x9300_0000_0000
_WAVES_IN_A_BATCH = 512  # enough to hide Python's cost for a step, and few enough to stay in the cache
_BYTES_IN_A_BATCH = 32 << 20  # of LDS and scratch
# Out of step, the first workgroup runs alone, since it often prepares what the others use. The rest run in
# this many parts.
_PARTS_OUT_OF_STEP = 3
_DEFAULT_STACK = 1024
# A launch is taken to be endless after a million steps, plus a generous allowance for each wave and byte.
_WORK, _WORK_FOR_A_WAVE, _WORK_FOR_A_BYTE = STEP_COST << 20, 1 << 14, 16
_PRELOAD_HEADER = 256  # bytes of code that run only on firmware that cannot preload arguments
Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    code: CodeObject
    kernel: KernelDescriptor
    grid: Dim3  # in workgroups
    block: Dim3  # in threads
    arguments: bytes  # the explicit ones, laid out
    shared_memory: int  # beyond the kernel's own

    def __post_init__(self) -> None:
        kernel, most_lds = self.kernel, LDS_BYTES[self.code.architecture]
        if min(self.grid) < 0 or not 0 < math.prod(self.block) <= kernel.most_threads or min(self.block) < 1:
            raise RuntimeError(
                f"{kernel.name} cannot run a grid of {self.grid} with blocks of {self.block}: "
                f"it takes 1 to {kernel.most_threads} threads in a block"
            )
        if not 0 <= self.shared_memory <= most_lds - kernel.lds_bytes:
            raise RuntimeError(
                f"{kernel.name} asks for {kernel.lds_bytes + self.shared_memory} bytes of shared memory, "
                f"but {self.code.architecture} has {most_lds}"
            )


@dataclass(frozen=True)
class LaunchReport:
    contended: bool  # another order of the waves might change the result
    stray: StrayAccess | None


def run(
    launch: Launch, regions: Sequence[Region], order: Order, rounding: Rounding, heartbeat: Callable[[], None]
) -> LaunchReport:
    """Runs the launch on these tensors. It calls `heartbeat` after each fixed amount of work."""
    arguments = _argument_segment(launch)
    sizes = (count * size for count, size in zip(launch.grid, launch.block, strict=True))
    packet = struct.pack("<HH3H2x3I40x", 0, 3, *launch.block, *sizes)
    memory = GlobalMemory(
        [
            *regions,
            Region("its code", IMAGE_ADDRESS, launch.code.image),
            Region("its arguments", _ARGUMENTS_ADDRESS, arguments),
            Region("its dispatch packet", _PACKET_ADDRESS, np.frombuffer(bytearray(packet), np.uint8)),
        ]
    )
    group_waves = -(-math.prod(launch.block) // LANES)
    granule = _LDS_GRANULE[launch.code.architecture]
    lds_bytes = -(-(launch.kernel.lds_bytes + launch.shared_memory) // granule) * granule
    scratch_bytes = -(-launch.kernel.scratch_bytes // 16) * 16 + _DEFAULT_STACK * launch.kernel.dynamic_stack
    fit = _BYTES_IN_A_BATCH // max(lds_bytes + group_waves * LANES * scratch_bytes, 1)
    contended = False

    def batches() -> Iterator[Waves]:
        nonlocal contended
        for ids in _workgroups(
            math.prod(launch.grid), max(min(_WAVES_IN_A_BATCH // group_waves, fit), 1), order
        ):
            lds = Lds(len(ids), lds_bytes, detects_races=group_waves > 1 and order is Order.IN_STEP)
            scratch = Scratch(len(ids), group_waves * LANES, scratch_bytes)
            yield _start(launch, Batch(memory, lds, scratch, rounding), ids, arguments)
            contended |= lds.contended

    work = _WORK + _WORK_FOR_A_WAVE * group_waves * math.prod(launch.grid)
    work += _WORK_FOR_A_BYTE * sum(len(each.data) for each in regions)
    scheduler = Scheduler(program_of(launch.code), order, work, heartbeat)
    np.empty(16 << 20, np.uint8)  # once it has freed such a block, glibc keeps its heap between steps
    with np.errstate(all="ignore"):
        scheduler.run(batches())
    return LaunchReport(bool(contended or memory.contended), scheduler.stray)


def _workgroups(count: int, most: int, order: Order) -> Iterator[np.ndarray]:
    """Yields the workgroups in batches. Out of step, most of them end before most others start.

    They are shuffled with a fixed seed, since any regular stride might keep racing workgroups together.
    """
    parts: Sequence[Any] = [range(count)]
    if order is not Order.IN_STEP:
        shuffled = np.random.default_rng(count).permutation(max(count - 1, 0)) + 1
        parts = [range(count)[:1], *map(np.sort, np.array_split(shuffled, _PARTS_OUT_OF_STEP))]
    for part in [each[::-1] for each in reversed(parts)] if order is Order.BACKWARD else parts:
        for first in range(0, len(part), most):
            yield np.array(part[first : first + most])


def _argument_segment(launch: Launch) -> np.ndarray:
    """Gives the explicit and the hidden arguments, with padding since a wide load may read past the last."""
    segment = bytearray(launch.arguments.ljust(launch.kernel.argument_bytes + 64, b"\0"))
    segment += bytes(-len(segment) % 4)
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": launch.shared_memory, "hidden_none": 0}
    for axis, count, size in zip("xyz", launch.grid, launch.block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        hidden |= {f"hidden_remainder_{axis}": 0, f"hidden_global_offset_{axis}": 0}
    for each in launch.kernel.arguments:
        if each.kind.startswith("hidden"):
            value = hidden.get(each.kind, HOST_SERVICES).to_bytes(8, "little")
            segment[each.offset : each.offset + each.size] = value.ljust(each.size, b"\0")[: each.size]
    return np.frombuffer(segment, np.uint8)


def _start(launch: Launch, batch: Batch, ids: np.ndarray, arguments: np.ndarray) -> Waves:
    """Gives the waves of these workgroups, with the registers that the hardware sets up."""
    kernel, (x, y, _) = launch.kernel, launch.block
    threads = np.arange(batch.scratch.threads, dtype=np.uint32).reshape(1, -1, LANES)
    preloaded = arguments.view(np.uint32)[kernel.preload >> 7 :][: kernel.preload & 0x7F]
    entry = kernel.entry + (_PRELOAD_HEADER if len(preloaded) else 0)
    waves = Waves(batch, np.arange(len(ids)), np.arange(threads.shape[1]), entry, _first_mode(kernel))
    waves.scalars.update(enumerate(map(constant, [*_user_registers(kernel), *preloaded.tolist()])))
    places = np.unravel_index(ids, launch.grid, order="F")
    wanted = [place for axis, place in enumerate(places) if kernel.rsrc2 >> 7 + axis & 1]
    for number, place in enumerate(wanted, start=kernel.rsrc2 >> 1 & 31):
        waves.scalars[number] = collapsed(place.astype(np.uint32).reshape(-1, 1, 1))
    if kernel.rsrc2 >> 10 & 1:
        raise Unsupported("a kernel that asks for its workgroup's information in a register")
    thread_ids = [threads % x, threads // x % y << 10, threads // (x * y) << 20]
    waves.vectors[0] = np.bitwise_or.reduce(thread_ids[: 1 + (kernel.rsrc2 >> 11 & 3)])
    waves.write_mask(EXEC, threads < math.prod(launch.block))
    return waves


def _user_registers(kernel: KernelDescriptor) -> list[int]:
    if kernel.properties & 0b10_0001:
        raise Unsupported("a kernel that asks for a private segment buffer, or to set up flat scratch")
    # The dispatch packet, the queue, the arguments and the dispatch's id, each in two registers.
    offered = {1: _PACKET_ADDRESS, 2: HOST_SERVICES, 3: _ARGUMENTS_ADDRESS, 4: 0}
    asked = [value for bit, value in offered.items() if kernel.properties >> bit & 1]
    registers = [half for value in asked for half in (value, value >> 32)]
    return registers + [kernel.scratch_bytes] * (kernel.properties >> 6 & 1)


def _first_mode(kernel: KernelDescriptor) -> int:
    """Moves the descriptor's rounding, denormal, clamp, IEEE and overflow fields to their places in MODE."""
    rsrc1 = kernel.rsrc1
    return rsrc1 >> 12 & 0xFF | (rsrc1 >> 21 & 1) << 8 | (rsrc1 >> 23 & 1) << 9 | (rsrc1 >> 26 & 1) << 23

"""How a kernel behaves on a side stream and in a replayed graph, as serving engines run it."""

import warnings
from typing import Any

import numpy as np
import torch

from .buffers import Buffer, holds_floats
from .calls import Calls, Placed, refill

_DELAY_CYCLES = 200_000_000  # about 0.1 s, in which a launch on another stream runs ahead


def side_stream(calls: Calls, placed: Placed, other: dict[str, Any]) -> None:
    """Calls on a side stream where the operands arrive late, so a kernel that ignores it sees old ones."""
    late = {name: each for name in placed if isinstance(each := calls.place(name), Buffer)}
    refill(placed, calls.job.arguments)
    stream = torch.cuda.Stream()

    def launch() -> Any:
        for name in _floats(other):
            placed[name].overwrite(Buffer.holding(other[name], calls.device, "contiguous", False))
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(_DELAY_CYCLES)
            for name in _floats(other):
                placed[name].overwrite(late[name])
            return calls.launch(placed)

    calls.run("on a side stream", placed, launch=launch)


def graph(calls: Calls, placed: Placed, other: dict[str, Any]) -> None:
    """Captures a graph on other contents, and replays it on the case's. A kernel need not allow that."""
    refill(placed, {name: value for name, value in other.items() if isinstance(value, np.ndarray)})
    recording = torch.cuda.CUDAGraph()
    capturing = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("error")  # a failed capture can spoil the process, so ask first
            try:
                calls.launch(placed)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            capturing = True
            with torch.cuda.graph(recording):
                returned = calls.launch(placed)
    except Exception as error:
        calls.outcome.spoiled = capturing
        cause = str(error).strip().partition("\n")[0]
        calls.outcome.notes.append(f"not checked in a graph, as it cannot be captured: {cause}")
        return

    def replay() -> Any:
        recording.replay()
        return returned

    for count in (1, 2):
        refill(placed, calls.job.arguments)
        calls.run(f"replay {count} of a graph captured on other contents", placed, launch=replay)


def _floats(arguments: dict[str, Any]) -> list[str]:
    """Names the float tensors. Indices stay, since a mixture of two batches could point anywhere."""
    return [name for name, value in arguments.items() if holds_floats(value)]

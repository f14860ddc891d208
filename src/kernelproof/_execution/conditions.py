"""Calling a kernel again under each of the conditions that a real GPU leaves to chance.

An autotuner may take any of its configs, and waves may run in any order. Where the emulator has to guess how
an instruction rounds, the other guess is tried too.
"""

import numpy as np

from kernelproof._emulator.scheduler import Order
from kernelproof._model.job import identical

from .calls import Calls, Conditions, Placed


def try_others(calls: Calls, placed: Placed, outputs: list[np.ndarray]) -> None:
    """Tries the other configs, orders and roundings, after a plain call that gave these outputs."""
    configs, number = calls.choice.most, 0
    try:
        _try_on_emulator(calls, placed, number, outputs)
        while (number := number + 1) < configs:
            calls.conditions = Conditions(number)
            outputs = calls.run_guarded("", placed)
            configs = max(configs, calls.choice.most)
            _try_on_emulator(calls, placed, number, outputs)
        if configs > 1 and calls.job.other_contents:
            calls.conditions = Conditions(tunes=True)
            calls.run_guarded("in the call in which it is autotuned", placed)
    finally:
        calls.conditions = Conditions()


def _try_on_emulator(calls: Calls, placed: Placed, config: int, outputs: list[np.ndarray]) -> None:
    if not (gpu := calls.gpu) or not gpu.launches:
        return
    if gpu.rounding.unpinned:
        calls.conditions = Conditions(config, other_rounding=True)
        other = calls.run_guarded("", placed, is_judged=False)
        if not identical(outputs, other):
            calls.outcome.guesses.append((outputs, other))
    for order in (Order.FORWARD, Order.BACKWARD) if gpu.contended or calls.job.other_contents else ():
        calls.conditions, how = Conditions(config, order=order), f"with its waves running {order.value}"
        if not identical(outputs, calls.run_guarded(how, placed)) and calls.job.deterministic:
            race = "as a race, a missing barrier or a stale workspace does"
            calls.violation("deterministic", calls.described(how), f"gave other bits than in step, {race}")

"""The calls that make up a job, and what they show of a kernel beyond its values."""

import inspect
from collections.abc import Callable
from functools import partial

import numpy as np

from kernelproof._model.job import NO_OUT, identical
from kernelproof.operations._operation import Arguments

from . import conditions, streams, views
from .buffers import FINITE_BYTE, Buffer, holds_floats, result_to_numpy, results_of
from .calls import Calls, Placed, refill
from .repeats import repeat


def exercise(calls: Calls) -> None:
    """Makes every call that the job asks for. The outputs and the violations go to `calls.outcome`."""
    job = calls.job
    placed = {name: calls.place(name) for name in job.arguments}
    check_first_result = _reuse_buffers(calls, placed, job.other_contents) if job.other_contents else None
    outputs = calls.run_guarded("", placed)
    conditions.try_others(calls, placed, outputs)
    result = outputs[0] if len(outputs) == 1 and not job.in_place and _takes_out(calls) else None
    if result is not None:
        out = calls.place_out(result, "contiguous")
        calls.run("with `out` full of NaN", placed | {"out": out})
        if job.other_contents:
            out.poison(FINITE_BYTE)
            calls.run("with the same `out`, now full of numbers", placed | {"out": out})
        if job.out_may_be:
            _pass_as_out(calls, placed, job.out_may_be)
    elif job.out_may_be:
        calls.outcome.notes.append(NO_OUT)
    if job.views:
        views.pass_strided(calls, placed, result)
    if job.broadcasts:
        views.pass_broadcasts(calls, placed)
    if job.other_contents and check_first_result:
        _repeat(calls, placed)
        _change_one_operand(calls, placed, job.other_contents)
        check_first_result()
        if calls.device != "cpu":
            streams.side_stream(calls, placed, job.other_contents)
            streams.graph(calls, placed, job.other_contents)


def _pass_as_out(calls: Calls, placed: Placed, name: str) -> None:
    both = calls.place(name)
    calls.run(f"with `{name}` as `out`", placed | {name: both, "out": both})


def _takes_out(calls: Calls) -> bool:
    try:
        return "out" not in calls.job.arguments and "out" in inspect.signature(calls.kernel).parameters
    except (TypeError, ValueError):  # a compiled function may have no signature
        return False


def _reuse_buffers(calls: Calls, placed: Placed, other: Arguments) -> Callable[[], None]:
    """Calls the kernel so that anything which it remembers of these buffers is stale on its next call.

    Gives a function that checks that the first call's result is still as it was.
    """
    refill(placed, other)
    returned = calls.call("", placed)
    calls.outputs("", placed, returned)
    operands = {
        each.tensor.untyped_storage().data_ptr() for each in placed.values() if isinstance(each, Buffer)
    }
    results = [
        each for each in results_of(calls.job, returned) if each.untyped_storage().data_ptr() not in operands
    ]
    earlier = [result_to_numpy(each) for each in results]
    own = calls.job.arguments
    # A cache that is keyed by one operand's contents is first filled while the other operands are wrong.
    for names in _operand_groups(calls):
        refill(placed, {name: own[name] for name in names})
        calls.call("", placed)
        refill(placed, {name: other[name] for name in names})
    for what, before in (
        ("contents that differ in a few elements", _slightly_changed(own)),
        ("other contents", other),
    ):
        refill(placed, before)
        calls.call("", placed)
        refill(placed, own)
        calls.run(f"after a call with {what} in the same buffers", placed)

    def check_first_result() -> None:
        if not identical(earlier, [result_to_numpy(each) for each in results]):
            calls.violation("state", "", "a later call overwrote the result of an earlier one")

    return check_first_result


def _slightly_changed(arguments: Arguments) -> Arguments:
    """Copies each float tensor's largest element to a few places, which a sampled checksum would miss."""
    changed = dict(arguments)
    for name, value in arguments.items():
        if holds_floats(value) and value.size:
            flat = value.flatten()
            sample = flat[: 1 << 16]
            largest = np.nan_to_num(np.abs(sample.real.astype(np.float32)), posinf=0).argmax()
            flat[[int(flat.size * share) for share in (0.382, 0.618, 0.854)]] = sample[largest]
            changed[name] = flat.reshape(value.shape)
    return changed


def _operand_groups(calls: Calls) -> list[list[str]]:
    """Gives the groups of inputs that can change while others stay. Indices are valid only together."""
    own = calls.job.arguments
    inputs = [name for name in own if name not in calls.job.in_place]
    codes = [name for name in inputs if isinstance(own[name], np.ndarray) and own[name].dtype == np.uint8]
    floats = [name for name in inputs if isinstance(own[name], float) or holds_floats(own[name])] + codes
    groups = [[name] for name in floats] + [[name for name in inputs if name not in floats]]
    return [names for names in groups if 0 < len(names) < len(own)]


def _change_one_operand(calls: Calls, placed: Placed, other: Arguments) -> None:
    """Changes each operand while the rest stay, since a cache keyed by one may hold another.

    No oracle has seen these mixtures, so the kernel is held to its own result in fresh buffers.
    """
    own, in_place = calls.job.arguments, calls.job.in_place
    for names in _operand_groups(calls) if calls.job.deterministic else ():
        changed, how = {name: other[name] for name in names}, f"after a change of {', '.join(names)} alone"
        calls.run("between changes of one operand", placed)
        refill(placed, changed | {name: own[name] for name in in_place})
        reused = calls.outputs(how, placed, calls.call(how, placed))
        fresh = {name: calls.place(name) for name in own}
        refill(fresh, other)
        calls.call(how, fresh)  # evicts what the kernel has cached by contents
        refill(fresh, own | changed)
        if not identical(reused, calls.outputs(how, fresh, calls.call(how, fresh))):
            calls.violation("state", how, "gave other bits than for the same values in fresh buffers")
        refill(placed, {name: own[name] for name in names})


def _repeat(calls: Calls, placed: Placed) -> None:
    run = partial(calls.run, placed=placed)
    if difference := repeat(run, calls.job.deterministic, twice=bool(calls.outcome.emulated)):
        calls.violation("deterministic", "", difference)

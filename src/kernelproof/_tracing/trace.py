"""A torch function's tape on given operands."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from kernelproof._emulated_gpu import emulating
from kernelproof._execution.buffers import numpy_dtype, to_numpy, to_torch
from kernelproof.oracles._formats import F32, Format
from kernelproof.oracles._tape.dtypes import is_fp8, is_wide
from kernelproof.oracles._tape.model import Step, Tape
from kernelproof.oracles._tape.values import Value

from .memory import storage_of
from .recorder import CannotFollow, TorchRecorder
from .tracer import Tracer


@dataclass(frozen=True)
class Traced:
    tape: Tape
    outputs: list[np.ndarray]  # as torch has computed them


def trace(
    reference: Callable[..., Any],
    operands: Mapping[str, Any],
    fmt: Format,
    strict: bool,
    in_place: Sequence[str] | None = None,
) -> Traced:
    """Runs the function on copies of these arrays. The tape holds for their contents, and not for others.

    `in_place` names the operands that it may write, if they are known.
    Raises CannotFollow, or whatever the function raises.
    """
    try:
        return _trace(reference, operands, in_place, TorchRecorder(fmt, strict=strict), nullcontext())
    except CannotFollow:
        raise
    except (AssertionError, RuntimeError, ValueError):  # it may need a GPU, so it gets an emulated one
        gpu = emulating("gfx942" if fmt.name == "e4m3fnuz" else "gfx950")
        return _trace(reference, operands, in_place, TorchRecorder(fmt, strict=strict), gpu)


def _trace(
    reference: Callable[..., Any],
    operands: Mapping[str, Any],
    declared: Sequence[str] | None,
    tape: TorchRecorder,
    device: AbstractContextManager[Any],
) -> Traced:
    tracer, arguments = Tracer(tape), []
    for position, (name, each) in enumerate(operands.items()):
        is_array = isinstance(each, np.ndarray)
        value = tape.add("operand", [], np.shape(each), each.dtype if is_array else None, position, name)
        arguments.append(tensor := to_torch(np.array(each, order="C")).clone() if is_array else each)
        if is_array:
            tracer.own[storage_of(tensor)] = tensor
            if each.size and (is_wide(each.dtype) or is_fp8(each.dtype)):
                tracer.memory.assign(tensor, value)
    given = [
        each.detach() if torch.is_tensor(each) else None for each in arguments
    ]  # a view may change in place
    with device:
        results = tracer.call(reference, arguments)
    in_place = [i for i, each in enumerate(given) if each is not None and storage_of(each) in tracer.written]
    if declared is not None:
        if others := [name for i, name in enumerate(operands) if i in in_place and name not in declared]:
            raise ValueError(f"it writes to `{others[0]}`, which is not declared to be in place")
        in_place = [i for i, name in enumerate(operands) if name in declared]
    tensors = [each.detach().cpu() for each in (*results, *(given[i] for i in in_place))]  # type: ignore[union-attr]
    outputs = [_output(tracer, each)._index for each in tensors]
    traced = Tape(tuple(tape.steps), tuple(outputs), tape.fmt, in_place=tuple(in_place))
    return Traced(_pruned(_with_scales_shared(traced), len(operands)), list(map(to_numpy, tensors)))


def _output(tracer: Tracer, tensor: torch.Tensor) -> Value:
    """Gives a result's value with its last rounding, under the conditions on which the whole tape rests."""
    tape = tracer.tape
    if tensor.dtype == torch.float64 or tensor.is_complex():
        raise CannotFollow(f"a result of {tensor.dtype}, since kernels are judged in float32 and narrower")
    value = tracer.memory.read(tensor)
    step = value._step
    while step.kind.move:
        step = tape.steps[step.inputs[-1]]
    tape.text = step.text  # of the expression that computed it
    if value._step.op == "may_round" and value._step.detail == numpy_dtype(tensor.dtype):
        value = Value(tape, value._step.inputs[0])  # a result's own rounding is required
    value = tape.rounded(value, tensor.dtype)
    if tape.guards and tensor.numel():
        tape.guards[:] = [reduce(tape.provided, tape.guards)]
        value = tape.provided(value, tape.guards[0])
    return value


def _with_scales_shared(tape: Tape) -> Tape:
    """Makes a quantizer's codes depend on the rounded scale that it returns, and so on a kernel's own."""
    steps = list(tape.steps)
    for index in tape.scales:
        source = tape.origin(steps[index].inputs[0])
        if steps[index].op == "round" and steps[index].dtype == F32 and steps[source].dtype is None:
            # The rounding takes the place of its input, so that all readers of that get the rounded scale.
            steps.append(steps[source])
            steps[source] = replace(steps[index], inputs=(len(steps) - 1,), shape=steps[source].shape)
            steps[index] = replace(steps[index], op="reshape", detail=None)
    return replace(tape, steps=tuple(steps))


def _pruned(tape: Tape, operands: int) -> Tape:
    """Keeps the operands and the steps that an output needs, each after its inputs."""
    places, waiting = {each: each for each in range(operands)}, sorted(tape.outputs, reverse=True)
    while waiting:
        if missing := [each for each in tape.steps[waiting[-1]].inputs if each not in places]:
            waiting += sorted(missing, reverse=True)
        else:
            places.setdefault(waiting.pop(), len(places))

    def renumbered(step: Step) -> Step:
        return replace(step, inputs=tuple(places[each] for each in step.inputs))

    steps = tuple(renumbered(tape.steps[each]) for each in places)
    return replace(tape, steps=steps, outputs=tuple(places[each] for each in tape.outputs))

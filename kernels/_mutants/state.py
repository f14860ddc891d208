"""Faults that any kernel can have, as wrappers around a sound one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.mutant import ZEROS, CatalogueRequest, Mutant, replacing
from kernelproof.kernels._registry import Kernel
from kernelproof.kernels._torch.arithmetic import indexable


@dataclass(frozen=True)
class Sound:
    """A sound kernel, with the positions of the operands that it writes."""

    kernel: Kernel
    in_place: tuple[int, ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.kernel(*arguments)

    def outputs(self, result: Any, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        returned = () if result is None else result if isinstance(result, tuple) else (result,)
        return [*returned, *(arguments[position] for position in self.in_place)]


def _largest(arguments: tuple[Any, ...]) -> int:
    """Gives the position of the weights, the cache or whatever else an operation reads most of."""
    return max(
        (i for i, each in enumerate(arguments) if torch.is_tensor(each)), key=lambda i: arguments[i].numel()
    )


def _last(tensor: torch.Tensor, past: int = 0) -> torch.Tensor:
    """Gives a view of the last element, or of the memory beyond it."""
    offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return indexable(tensor).as_strided((1,), (1,), int(tensor.storage_offset()) + offset + past)


def _flip_a_bit(element: torch.Tensor) -> None:
    element.view(torch.uint8)[0] ^= 4


def _zeros(sound: Sound, *arguments: Any) -> Any:
    result = sound(*arguments)
    for tensor in sound.outputs(result, arguments):
        indexable(tensor).zero_()
    return result


def _one_nan(sound: Sound, *arguments: Any) -> Any:
    result = sound(*arguments)
    tensor = sound.outputs(result, arguments)[0]
    _last(tensor).copy_(indexable(torch.full((1,), torch.nan).to(tensor.dtype)))
    return result


def _wrong_in_band(sound: Sound, band: range, *arguments: Any) -> Any:
    result = sound(*arguments)
    if any(size in band for each in arguments if torch.is_tensor(each) for size in each.shape):
        _last(sound.outputs(result, arguments)[0]).view(torch.uint8)[-1] ^= 0x60
    return result


def _has_size_in(band: range, shape: dict[str, Any]) -> bool:
    sizes = [size for key, size in shape.items() if type(size) is int and key != "elements"]
    return any(size in band for size in [*sizes, *(shape["size"] if type(shape.get("size")) is list else ())])


def _changes_input(sound: Sound, *arguments: Any) -> Any:
    result = sound(*arguments)
    _flip_a_bit(_last(arguments[0]))
    return result


def _ignores_strides(sound: Sound, *arguments: Any) -> Any:
    position = _largest(arguments)
    tensor = arguments[position]
    dense = torch.empty(tensor.shape, device="meta").stride()
    return sound(*replacing(arguments, position, tensor.as_strided(tensor.shape, dense)))


def _wraps_offsets(sound: Sound, *arguments: Any) -> Any:
    """Calls the kernel as if its offsets had 32 bits, so that it misses the elements past 2^31."""
    position = _largest(arguments)
    near = arguments[position].clone(memory_format=torch.contiguous_format)
    indexable(near).view(-1)[1 << 31 :] = 0
    result = sound(*replacing(arguments, position, near))
    if position in sound.in_place:
        indexable(arguments[position]).copy_(indexable(near))
    return result


class _Remembering:
    """The faults that carry something from one call to the next. Each is a method."""

    def __init__(self, sound: Sound) -> None:
        self._sound, self._held, self._count = sound, None, 0
        self._kept: Any = None

    def _seen_before(self, tensor: torch.Tensor) -> bool:
        seen, self._held = self._held is tensor, tensor  # type: ignore[assignment]
        return seen

    def stale(self, *arguments: Any) -> Any:
        if not self._seen_before(arguments[0]):
            self._kept = arguments[0].clone()
        return self._sound(self._kept, *arguments[1:])

    def race(self, *arguments: Any) -> Any:
        self._count = self._count + 1 if self._seen_before(arguments[0]) else 0
        result = self._sound(*arguments)
        if self._count % 4 == 3:
            _flip_a_bit(_last(self._sound.outputs(result, arguments)[0]))
        return result

    def one_buffer(self, *arguments: Any) -> Any:
        result = self._sound(*arguments)
        if not self._seen_before(arguments[0]):
            self._kept = result
        return self._kept.copy_(result)

    def stale_in_graph(self, *arguments: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._kept
        self._kept = self._sound(*arguments)
        return self._kept


def _on_default_stream(sound: Sound, *arguments: Any) -> Any:
    if torch.cuda.is_current_stream_capturing():
        return sound(*arguments)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return sound(*arguments)


def _with_out(sound: Sound, fault: str, *arguments: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    result = sound(*arguments)
    if fault == "unwritten":
        out = torch.empty_like(result) if out is None else out
        before = _last(out).clone()
        _last(out.copy_(result)).copy_(before)
    elif out is None or fault == "ignored":
        return result
    elif fault == "accumulated":
        out.copy_((out.float().nan_to_num() + result.float()).where(out.float().isfinite(), result.float()))
    else:
        _last(out.copy_(result), past=1).zero_()
    return out


def _clears_out(sound: Sound, *arguments: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    return sound(*arguments) if out is None else out.zero_().copy_(sound(*arguments))


def _past_operand(sound: Sound, *arguments: Any) -> Any:
    result = sound(*arguments)
    _last(arguments[sound.in_place[-1]], past=1).zero_()
    return result


def _strided(shape: dict[str, Any]) -> bool:
    return not shape["layouts"] or bool({"padded", "stepped", "transposed"} & set(shape["layouts"]))


def faults(sound: Sound, request: CatalogueRequest, device: str, several_outputs: bool) -> Iterator[Mutant]:
    def fault(name: str, kernel: Kernel) -> Mutant:
        return Mutant("state", name, kernel, by_value=False)

    yield Mutant("vacuous", ZEROS, partial(_zeros, sound))
    yield Mutant("vacuous", "one element is NaN", partial(_one_nan, sound), by_value=False)
    yield Mutant(
        "indexing", "strides are ignored", partial(_ignores_strides, sound), _strided, by_value=False
    )
    yield Mutant(
        "indexing", "offsets are 32 bits", partial(_wraps_offsets, sound), lambda s: s["elements"] > 1 << 31
    )
    for band in (range(249, 256), range(513, 516)):
        name = f"the last element is wrong where a size is from {band[0]} to {band[-1]}"
        yield Mutant("indexing", name, partial(_wrong_in_band, sound, band), partial(_has_size_in, band))
    yield fault("an input is changed", partial(_changes_input, sound))
    yield fault("an input is cached by its identity", _Remembering(sound).stale)
    yield fault("one repeat in four differs", _Remembering(sound).race)
    if device != "cpu":
        yield fault("launches on the default stream", partial(_on_default_stream, sound))
    if sound.in_place:
        yield fault("writes past an operand in place", partial(_past_operand, sound))
    elif not several_outputs:
        yield fault("every call returns the same buffer", _Remembering(sound).one_buffer)
        yield fault("the last element is not written", partial(_with_out, sound, "unwritten"))
        yield fault("`out` is accumulated into", partial(_with_out, sound, "accumulated"))
        yield fault("`out` is ignored", partial(_with_out, sound, "ignored"))
        yield fault("writes past `out`", partial(_with_out, sound, "overrun"))
        if request.out_may_be:
            yield fault("`out` is cleared before the inputs are read", partial(_clears_out, sound))


def stale_in_graph(kernel: Kernel) -> Mutant:
    """Gives the fault of an old result in a graph, for a sound kernel that a graph can capture."""
    stale = _Remembering(Sound(kernel, ())).stale_in_graph
    return Mutant("state", "a graph replays an old result", stale, by_value=False)

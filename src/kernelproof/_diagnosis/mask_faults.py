"""Faults of the masks that give each row a band of columns, such as causal masks and sliding windows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from kernelproof.kernels._mutants.formula_attention import Attention
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.oracles._tape.model import Step

from .evaluation import OnTensors, StepFunction, first_queries
from .hypotheses import Program, StepFault
from .reduction_faults import softmaxes
from .regions import TILES

_MASKING = -1e4  # a term from here down hides a logit
_FINITE = (1e1, 1e2, 1e4, 1e6, 1e9)  # what a kernel may take for infinity
# Where the second of a pair fits as well as the first, the values do not tell the number.
VAGUER = (("takes 0 for", "takes a finite number for"), ("a logit of 0", "a finite logit"))


@dataclass(frozen=True)
class Band:
    """The columns that a step lets each row see."""

    first: torch.Tensor
    stop: torch.Tensor  # one past the last
    count: int
    seeing: Callable[[torch.Tensor], StepFunction]  # gives the step with another mask of visible columns

    def moved(self, first: torch.Tensor | int, stop: torch.Tensor | int) -> StepFunction:
        at = torch.arange(self.count)
        return self.seeing((at >= first) & (at < stop))


def band_of(program: Program, index: int) -> Band | None:
    """Finds the mask of a `where`, of an addition of minus infinity, or of a `tril` or `triu`."""
    graph, step = program.graph, program.graph.steps[index]
    inputs = [program.plain.values[each] for each in step.inputs]
    if step.op == "where" and inputs[0].ndim:
        sizes = [graph.size(graph.tape.origin(each, "round")) for each in step.inputs[1:]]
        hides = sizes[0] < sizes[1]
        return _band((inputs[0] > 0) != hides, lambda visible: _with_input(0, (visible != hides).float()))
    for position, term in enumerate(inputs) if step.op == "add" else ():
        if term.ndim and (least := float(term.min())) <= _MASKING and term[term > least].eq(0).all():
            return _band(term > least, partial(_with_added_mask, position))
    if step.op == "index" and inputs[0].shape == (graph.size(index) + 1,) and len(step.shape) > 1:
        kept = torch.as_tensor(step.detail[0]) > 0  # the tracer puts a zero before the elements
        return _band(kept, lambda visible: lambda step, x: x[1:].view(step.shape) * visible)
    return None


def _band(visible: torch.Tensor, seeing: Callable[[torch.Tensor], StepFunction]) -> Band | None:
    at, count = torch.arange(visible.shape[-1]), visible.shape[-1]
    stop = (at + 1).where(visible, 0).amax(-1, True)
    first = at.where(visible, stop).amin(-1, True)
    is_band = count > 2 and torch.equal(visible.sum(-1, True), stop - first)
    chooses_rows = not visible.all() and torch.equal(visible.any(-1), visible.all(-1))
    return Band(first, stop, count, seeing) if is_band and not chooses_rows else None


def _with_input(position: int, value: torch.Tensor) -> StepFunction:
    return lambda step, *inputs: compute(step, *inputs[:position], value, *inputs[position + 1 :])


def _with_added_mask(position: int, visible: torch.Tensor) -> StepFunction:
    return _with_input(position, torch.where(visible, 0.0, -torch.inf))


def wrong_masks(program: Program, index: int) -> Iterator[StepFault]:
    step = program.graph.steps[index]
    if step.op == "attention":
        yield from _of_attention(program, step)
    elif band := band_of(program, index):
        first, stop = band.first, band.stop
        edges = [*_wrong_edges(first, stop), *_wrong_rows(first, stop, band.count)]
        yield from ((words, band.moved(*ends)) for words, *ends in edges)
    for position, each in enumerate(step.inputs) if step.op in ("where", "add") else ():
        value = program.plain.values[each]
        if program.graph.steps[each].op == "constant" or step.op == "add":
            words = f"takes a finite number for {'the infinity in ' * (step.op == 'add')}${position}"
            for size in _FINITE if value.isinf().any() else ():
                yield words, _with_input(position, value.nan_to_num(torch.nan, size, -size))


def _wrong_edges(first: torch.Tensor, stop: torch.Tensor) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    for shift, words in ((1, "late"), (-1, "early")):
        yield f"ends each row's visible range one too {words}", first, stop + shift
        yield f"starts each row's visible range one too {words}", (first + shift).where(first > 0, 0), stop
        if first.any():
            widest = (stop - first).max()
            yield (
                f"starts each row's visible range one too {words}",
                first.maximum(stop - widest + shift),
                stop,
            )
            yield f"has each row's visible range one too {words}", stop - widest + shift, stop + shift
    count = stop - first
    for tile in (each for each in TILES[1:] if each < count.max()):
        yield f"hides what lies past the last full tile of {tile}", first, first + count // tile * tile
        yield f"shows all the rest of the last tile of {tile}", first, first - (-count // tile) * tile
        yield f"shows only the first {tile}", first, first + count.clamp(max=tile)
        yield f"shows only the last {tile}", stop - count.clamp(max=tile), stop
        yield f"shows only the last tile of {tile}", first + (count - 1) // tile * tile, stop


def _wrong_rows(
    first: torch.Tensor, stop: torch.Tensor, count: int
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yields the faults of a mask whose columns count from 0 in each row."""
    yield "ignores where each row's visible range starts", first * 0, stop
    yield "ignores where each row's visible range ends", first, stop * 0 + count
    for tile in (each for each in TILES[1:] if each < count and first.any()):
        yield (
            f"rounds the start of the visible range down to a multiple of {tile}",
            first // tile * tile,
            stop,
        )
        yield (
            f"rounds the start of the visible range up to a multiple of {tile}",
            -(-first // tile) * tile,
            stop,
        )
        yield (
            f"rounds the end of the visible range up to a multiple of {tile}",
            first,
            -(-stop // tile) * tile,
        )
    if first.ndim < 2 or (rows := first.shape[-2]) < 2:
        return
    for shift, corner in (
        ((rows - count, "top left"), (count - rows, "bottom right")) if rows != count else ()
    ):
        yield f"aligns its diagonal to the {corner}", (first + shift).where(first > 0, 0), stop + shift
    if rows == count:
        yield "has its mask transposed", (count - stop).flip(-2), (count - first).flip(-2)
    for tile in (each for each in TILES if each < 2 * rows):
        top = torch.arange(rows) // tile * tile
        for which, row in (("first", top), ("last", (top + tile - 1).clamp(max=rows - 1))):
            words = f"from the {which} row of each tile of {tile}"
            yield f"takes the start of the visible range {words}", first[..., row, :], stop
            yield f"takes the end of the visible range {words}", first, stop[..., row, :]


def _of_attention(program: Program, step: Step) -> Iterator[StepFault]:
    """Yields the faults of a formula's attention, which is one step."""
    first, stop = torch.tensor(step.detail.first), torch.tensor(step.detail.stop)
    keys = program.graph.shape(step.inputs[1])[0]

    def seeing(first: torch.Tensor, stop: torch.Tensor, step: Step, *inputs: torch.Tensor) -> torch.Tensor:
        ends = {"first": first.clamp(0, keys).numpy(), "stop": stop.clamp(0, keys).numpy()}
        return compute(replace(step, detail=replace(step.detail, **ends)), *inputs)

    def mixing(softmax: OnTensors) -> StepFunction:
        return Attention(mix=lambda logits, v, dtype: softmax(logits) @ v)

    yield from ((words, partial(seeing, a, b)) for words, a, b in _wrong_edges(first, stop))
    starts = torch.tensor(first_queries(step))
    request = torch.bucketize(torch.arange(len(first)), starts, right=True) - 1
    first_key = torch.cat([stop[:1] * 0, stop[starts[1:] - 1]])[request]
    cached = stop - first_key - (torch.arange(len(first)) - starts[request] + 1)
    window_start = (stop - cached - (stop - first).max()).maximum(first_key)
    yield "aligns its diagonal to the top left", partial(seeing, window_start, stop - cached)
    yield "ignores where each row's visible range starts", partial(seeing, first_key, stop)
    yield "lets a request see the keys of those before it", partial(seeing, first * 0, stop)
    for words, softmax in softmaxes(int((stop - first).max()), (), with_regions=False):
        yield f"has a softmax that {words}", mixing(softmax)
    yield "gives hidden keys a logit of 0", Attention(masked=0.0)
    yield from (("gives hidden keys a finite logit", Attention(masked=-size)) for size in _FINITE)

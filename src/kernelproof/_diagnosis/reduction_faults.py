"""Faults of sums, products, maxima, softmaxes and scans, most of which a kernel does tile by tile."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.oracles._tape.model import Step

from .evaluation import OnTensors, Outputs, after, instead
from .hypotheses import Hypothesis, Program, StepFault
from .regions import TILES, padded_sizes, regions, tiles_of

SUMS = ("dot", "sum", "atomic_sum")
REDUCTIONS = (*SUMS, "max", "softmax")
_MOST_PARTS = 16  # of a sum, each of which takes a call
_LN_2 = math.log(2)
_ONE_TERM = {"at the first index": "misses its first term", "at the last index": "misses its last term"}
_OTHER_REDUCTIONS: dict[str, dict[str, OnTensors]] = {
    "sum": {"is a mean": lambda x: x.mean(-1), "is a maximum": lambda x: x.amax(-1)}
    | {"runs along the axis before the last": lambda x: x.sum(-2)},
    "max": {"is a sum": lambda x: x.sum(-1), "is a mean": lambda x: x.mean(-1)}
    | {"mixes up minimum and maximum": lambda x: x.amin(-1)}
    | {"starts from zero": lambda x: x.amax(-1).clamp(min=0)}
    | {"runs along the axis before the last": lambda x: x.amax(-2)},
    "cumsum": {"leaves out each element's own term": lambda x: x.cumsum(-1) - x, "is left out": lambda x: x}
    | {"runs backward": lambda x: x.flip(-1).cumsum(-1).flip(-1)}
    | {"runs along the axis before the last": lambda x: x.cumsum(-2)}
    | {"is not reset between rows": lambda x: x.flatten().cumsum(0).view(x.shape)},
}
# A tile's share of a softmax is exp(a × its maximum + b × the logarithm of its total), where both are 1.
_MERGES = {
    "gives equal weights to": (0, 0),
    "does not bring to one maximum": (0, 1),
    "ignores the totals when it merges": (1, 0),
    "takes exp2 of natural logarithms when it merges": (_LN_2, _LN_2),
    "takes exp of logarithms to the base 2 when it merges": (1 / _LN_2, 1 / _LN_2),
    "adds log2 of a total to a natural maximum when it merges": (1, 1 / _LN_2),
    "adds the natural logarithm of a total to a maximum in base 2 when it merges": (1, _LN_2),
}


def wrong_reductions(program: Program, index: int) -> Iterator[StepFault]:
    graph, step = program.graph, program.graph.steps[index]
    if step.op not in (*REDUCTIONS, "cumsum") or (count := graph.shape(step.inputs[0])[-1]) < 2:
        return
    yield from ((words, instead(function)) for words, function in _OTHER_REDUCTIONS.get(step.op, {}).items())
    if step.op == "cumsum":
        for words, tile in tiles_of(count).items():
            yield f"carries nothing between {words}", instead(partial(_scan_in_tiles, tile, False))
            yield f"carries only the last total between {words}", instead(partial(_scan_in_tiles, tile, True))
    elif step.op == "softmax":
        yield from ((words, instead(function)) for words, function in softmaxes(count, graph.sizes))
    else:
        yield from _wrong_terms(program, index, count)
        yield from _wrong_extents(step, graph.shape(step.inputs[0]))
    if step.op in SUMS:
        yield from _wrong_accumulators(program, step, count)
    if step.op == "sum" and (centred := _centred_values(program, step)) is not None:
        yield "is taken as E[x²] - E[x]², which cancels", partial(_from_moments, program, centred)
    if step.op in ("sum", "max"):
        yield from _unmasked_padding(program, step, count)


def _centred_values(program: Program, total: Step) -> int | None:
    """Gives x, if this is the sum of (x - mean)²."""
    graph = program.graph
    square = graph.steps[graph.tape.origin(total.inputs[0])]
    if square.op != "multiply" or len(set(square.inputs)) > 1:
        return None
    difference = graph.steps[square.inputs[0]]
    is_centring = difference.op == "add" and graph.size(difference.inputs[1]) < math.prod(square.shape)
    return difference.inputs[0] if is_centring else None


def _from_moments(program: Program, values: int, step: Step, squares: torch.Tensor) -> torch.Tensor:
    x = program.plain.latest[values].reshape(squares.shape)
    return (x.square().mean(-1) - x.mean(-1).square()) * x.shape[-1]


def keeping(kept: torch.Tensor, step: Step, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """Reduces only the terms under this mask."""
    return compute(step, x.where(kept, 0.0 if step.op in SUMS else -math.inf), *others)


def _weighted(times: torch.Tensor, step: Step, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    return compute(step, x * times, *others)


def _averaging(kept: torch.Tensor, step: Step, x: torch.Tensor) -> torch.Tensor:
    return keeping(kept, step, x) / kept.float().mean()


def _is_a_mean(program: Program, index: int) -> bool:
    return program.graph.steps[index].op == "sum" and any(
        reader.op in ("quotient", "divide", "multiply") and not program.graph.shape(reader.inputs[1])
        for reader in program.graph.tape.readers(index)
    )


def _wrong_terms(program: Program, index: int, count: int) -> Iterator[StepFault]:
    step, is_a_mean, at = program.graph.steps[index], _is_a_mean(program, index), torch.arange(count)
    for where, dropped in regions(count, program.graph.sizes):
        yield _ONE_TERM.get(where, f"drops the terms {where}"), partial(keeping, ~dropped)
        if is_a_mean:
            yield f"neither adds nor counts the terms {where}", partial(_averaging, ~dropped)
        if step.op in SUMS and "past the first" not in where:
            yield f"adds twice the terms {where}", partial(_weighted, 1 + dropped)
    if is_a_mean:
        yield "is divided by one less than its count", after(lambda y: y * count / (count - 1))
    for words, size in padded_sizes(count).items():
        if is_a_mean:
            yield (
                f"is divided by its count rounded up to {words}",
                after(partial(torch.mul, other=count / size)),
            )
        for source, fill in _FILLS.items():
            yield f"has no mask, and takes {source} up to {words}", partial(_padded, fill, size - count)
    for tile in (each for each in TILES[2:8] if step.op in SUMS and each < count and count % each):
        overlap = (at >= count - tile) & (at < count // tile * tile)
        yield f"counts twice the overlap of a last, shifted tile of {tile}", partial(_weighted, 1 + overlap)


def _next_rows(x: torch.Tensor, extra: int) -> torch.Tensor:
    """Gives what follows each row in memory, with zeros past the end."""
    flat, count = F.pad(x.flatten(), (0, extra)), x.shape[-1]
    return flat.as_strided((x.numel() // count, extra), (count, 1), count).reshape(*x.shape[:-1], extra)


# What an unmasked tile may hold past the end of a row. Each takes the rows and the number of elements.
_FILLS: dict[str, OnTensors] = {
    "the next row's terms": _next_rows,
    "its first terms again": lambda x, extra: x[..., torch.arange(extra) % x.shape[-1]],
    "its last term again": lambda x, extra: x[..., -1:].expand(*x.shape[:-1], extra),
}


def _padded(fill: OnTensors, extra: int, step: Step, *inputs: torch.Tensor) -> torch.Tensor:
    return compute(step, *(torch.cat([x, fill(x, extra)], -1) for x in inputs))


def _unmasked_padding(program: Program, step: Step, count: int) -> Iterator[StepFault]:
    """Yields the faults in which loads give a number past a row's end, and what follows is not masked."""
    graph, plain, (source,) = program.graph, program.plain, step.inputs
    sources = graph.tape.sources(source)
    held = [i for i in sources if graph.steps[i].op in REDUCTIONS]
    loads = [i for i in graph.operands if i in sources and graph.size(i) % count == 0]

    def with_padding(other: float, extra: int, step: Step, x: torch.Tensor) -> torch.Tensor:
        latest, filled = plain.latest, after(partial(torch.full_like, fill_value=other))
        held_now = {i: after(partial(_giving, latest[i])) for i in held}
        values, plain.latest = plain.changed(held_now | dict.fromkeys(loads, filled)), latest
        return _padded(
            lambda *_: (values or latest)[source][..., :1].expand(*x.shape[:-1], extra), 0, step, x
        )

    for other, name in ((0.0, "zeros"), (1.0, "ones")) if loads else ():
        for words, size in padded_sizes(count).items():
            words = f"has unmasked terms from the {name} that pad its rows to {words}"
            yield words, partial(with_padding, other, size - count)


def _giving(value: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return value


def _wrong_extents(step: Step, shape: tuple[int, ...]) -> Iterator[StepFault]:
    """Yields the faults in which rows or groups share what each should have for itself."""
    if step.op == "dot" or math.prod(shape[:-1]) < 2:
        return
    join: OnTensors = torch.amax if step.op == "max" else torch.mean
    running: OnTensors = (lambda y: y.cummax(0).values) if step.op == "max" else partial(torch.cumsum, dim=0)

    def over(rows: int, y: torch.Tensor) -> torch.Tensor:
        return join(y.reshape(-1, rows), -1).repeat_interleave(rows).view(y.shape)

    yield "is taken over the whole tensor", after(partial(over, math.prod(shape[:-1])))
    yield "is not reset between rows", after(lambda y: running(y.flatten()).view(y.shape))
    if 1 < shape[-2] < math.prod(shape[:-1]):
        yield "is taken over the axis before the last too", after(partial(over, shape[-2]))
        yield "is not reset between groups", after(lambda y: running(y.movedim(-1, 0)).movedim(0, -1))
    for rows in (each for each in TILES[:5] if each < shape[-2] and not shape[-2] % each):
        yield f"is shared by neighbouring rows or groups, as many as {rows}", after(partial(over, rows))


def _wrong_accumulators(program: Program, step: Step, count: int) -> Iterator[StepFault]:
    def in_parts(
        size: int, dtype: torch.dtype, is_running: bool, step: Step, *inputs: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros(())
        for parts in zip(*(each.split(size, -1) for each in inputs), strict=True):
            part = compute(step, *parts)
            total = (total + part).to(dtype).float() if is_running else total + part.to(dtype).float()
        return total

    def unrescaled(tile: int, step: Step, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        peaks = _in_tiles(x, tile, 0).amax(-1).cummax(-1).values
        return compute(step, x * _spread(peaks[..., -1:] / peaks, tile, count).nan_to_num(0, 0), *others)

    def readded(tile: int, step: Step, *inputs: torch.Tensor) -> torch.Tensor:
        return _weighted((count - 1) // tile + 1 - torch.arange(count) // tile, step, *inputs)

    terms = program.graph.steps[program.graph.tape.origin(step.inputs[0], "round")]
    for words, tile in tiles_of(count).items():
        yield f"adds its running total again after each of {words}", partial(readded, tile)
        if terms.op in ("exp", "exp2"):
            yield f"is not rescaled when the maximum rises between {words}", partial(unrescaled, tile)
        for name, dtype in (("bf16", torch.bfloat16), ("f16", torch.float16)):
            if count <= _MOST_PARTS * tile:
                yield (
                    f"rounds its running sum to {name} between {words}",
                    partial(in_parts, tile, dtype, True),
                )
                yield f"rounds to {name} the sums of {words}", partial(in_parts, tile, dtype, False)


def _in_tiles(x: torch.Tensor, tile: int, fill: float) -> torch.Tensor:
    return F.pad(x, (0, -x.shape[-1] % tile), value=fill).unflatten(-1, (-1, tile))


def _spread(of_tiles: torch.Tensor, tile: int, count: int) -> torch.Tensor:
    return of_tiles.repeat_interleave(tile, -1)[..., :count]


def _scan_in_tiles(tile: int, carries: bool, x: torch.Tensor) -> torch.Tensor:
    scans = _in_tiles(x, tile, 0).cumsum(-1)
    carried = F.pad(scans[..., :-1, -1], (1, 0))[..., None] if carries else 0
    return (scans + carried).flatten(-2)[..., : x.shape[-1]]


def softmaxes(
    count: int, sizes: tuple[int, ...], with_regions: bool = True
) -> Iterator[tuple[str, OnTensors]]:
    """Yields wrong softmaxes, as functions of the logits. A product with values may follow each."""
    yield "is a sigmoid", torch.sigmoid
    yield "is left out", lambda x: x
    yield "is applied twice", lambda x: x.softmax(-1).softmax(-1)
    yield "has the base 2", lambda x: (x * _LN_2).softmax(-1)
    yield "has its logits times log2(e)", lambda x: (x / _LN_2).softmax(-1)
    yield "is not divided by its total", _weights
    yield "is divided twice by its total", lambda x: x.softmax(-1) / _weights(x).sum(-1, True)
    yield "starts its total at 1", lambda x: _weights(x) / (1 + _weights(x).sum(-1, True))
    for constant in (0, 10, 20, 40):  # which a kernel may take out in its place
        yield "does not take out its maximum", partial(_less_a_constant, constant)
    yield "runs along the axis before the last", lambda x: x.softmax(-2)
    for where, dropped in regions(count, sizes) if with_regions else ():
        yield _ONE_TERM.get(where, f"drops the terms {where}"), partial(_dropping, dropped, True)
        yield f"leaves out of its total the terms {where}", partial(_dropping, dropped, False)
    for words in padded_sizes(count):
        yield f"counts logits of zero that pad it to {words}", partial(_with_padding, words, _zeros)
        yield (
            f"has no mask, and takes the next row's up to {words}",
            partial(_with_padding, words, _next_rows),
        )
    for words, tile in tiles_of(count).items():
        yield f"is taken separately in {words}", partial(_merged, None, tile)
        yield f"does not rescale its running total between {words}", partial(_online, tile, True, False)
        yield f"does not rescale what it has weighted between {words}", partial(_online, tile, False, True)
        yield f"rescales nothing when its maximum rises between {words}", partial(_online, tile, False, False)
        for how, factors in _MERGES.items():
            yield f"{how} {words}", partial(_merged, factors, tile)


def _weights(x: torch.Tensor) -> torch.Tensor:
    return (x - x.amax(-1, True)).exp()


def _less_a_constant(constant: float, x: torch.Tensor) -> torch.Tensor:
    return (x - constant).exp() / (x - constant).exp().sum(-1, True)


def _zeros(x: torch.Tensor, extra: int) -> torch.Tensor:
    return x.new_zeros(*x.shape[:-1], extra)


def _dropping(dropped: torch.Tensor, everywhere: bool, x: torch.Tensor) -> torch.Tensor:
    kept = x.masked_fill(dropped, -math.inf)
    return kept.softmax(-1).nan_to_num() if everywhere else (x - kept.logsumexp(-1, True)).exp()


def _with_padding(size: str, fill: OnTensors, x: torch.Tensor) -> torch.Tensor:
    count = x.shape[-1]
    return torch.cat([x, fill(x, padded_sizes(count).get(size, count) - count)], -1).softmax(-1)[..., :count]


def _online(tile: int, rescales_weights: bool, rescales_total: bool, x: torch.Tensor) -> torch.Tensor:
    peaks = _spread(_in_tiles(x, tile, -math.inf).amax(-1).cummax(-1).values, tile, x.shape[-1])
    stale, rescaled = (x - peaks).exp().nan_to_num(), _weights(x)
    return (rescaled if rescales_weights else stale) / (rescaled if rescales_total else stale).sum(-1, True)


def _merged(factors: tuple[float, float] | None, tile: int, x: torch.Tensor) -> torch.Tensor:
    tiles = _in_tiles(x, tile, -math.inf)
    weights, peaks = tiles.softmax(-1).nan_to_num(), tiles.amax(-1)
    if factors:
        shares = factors[0] * peaks + factors[1] * (tiles.logsumexp(-1) - peaks)
        weights = weights * shares.where(peaks > -math.inf, -math.inf).softmax(-1)[..., None]
    return weights.flatten(-2)[..., : x.shape[-1]]


def statistics_of_tiles(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults in which each tile of a row is normalized or scaled by its own terms alone."""
    graph, plain = program.graph, program.plain

    def outputs(steps: list[int], tile: int, count: int) -> Outputs:
        tiles, joined = torch.arange(count) // tile, plain.outputs({})
        for mask in (tiles == each for each in tiles.unique()):
            changes = {i: partial(_averaging if _is_a_mean(program, i) else keeping, mask) for i in steps}
            if not (joined and (own := plain.outputs(changes))):
                return None
            pairs = zip(own, joined, strict=True)
            joined = [new.where(mask, old) if new.shape[-1:] == (count,) else new for new, old in pairs]
        return joined

    for count in {graph.shape(each)[-1] for each in graph.outputs if graph.shape(each)}:
        steps = [i for i in graph.of_kind("sum", "max") if graph.shape(graph.steps[i].inputs[0])[-1] == count]
        for words, tile in tiles_of(count).items() if steps else ():
            if count <= _MOST_PARTS * tile:
                names = " and ".join(dict.fromkeys(map(graph.name, steps)))
                yield f"{names} is taken separately in {words}", partial(outputs, steps, tile, count)

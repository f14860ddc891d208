"""The geometry of the page's charts and maps. The templates turn it into markup."""

import math
from dataclasses import dataclass
from itertools import groupby

from kernelproof._model.result import WrongMap
from kernelproof._store.records import Run

from .coverage import Cell, LayerMap
from .history import Series
from .text import figure

SHADES = 5
_HEADROOM = 1.3  # of a chart, in limits
_MOST_DOTS = 15
_LAYERS_IN_A_BLOCK = 40


@dataclass(frozen=True)
class Chart:
    """In per cent of its box, so that it takes any width."""

    line: str
    limit: str
    marks: list[tuple[float, float, str]]  # x, y and a class


def chart(series: Series, history: list[Run]) -> Chart:
    places = {run.number: i for i, run in enumerate(history)}
    shares = [series.share(point.value) for point in series.points]
    top = _HEADROOM * (1 if series.now.bound is not None else max(filter(math.isfinite, [0, *shares])) or 1)

    def y(share: float) -> float:
        return round(100 - 100 * min(share / top, 1), 1)

    xs = [round(100 * places[p.run] / (len(history) - 1), 1) if history[1:] else 100 for p in series.points]
    marks = []
    for x, share, point in zip(xs, shares, series.points, strict=True):
        # The format is to blame for a failure only where it is past its limit.
        past = point.bound is not None and share > series.share(point.bound)
        failed = point.failed and (past or series.kind == "implementation")
        kind = "fail" if failed else "off" if share > top else "now" if point is series.now else "dot"
        if kind != "dot" or len(xs) <= _MOST_DOTS:
            marks.append((x, y(share), kind))
    limit, start = "", 0.0
    for bound, group in groupby(zip(xs, series.points, strict=True), lambda each: each[1].bound):
        end = [x for x, _ in group][-1]
        if bound is not None and series.now.bound is not None:
            limit += f"M{start} {y(series.share(bound) or 1)}H{end}"
        start = end
    return Chart(" ".join(f"{x:g},{y(share):g}" for x, share in zip(xs, shares, strict=True)), limit, marks)


@dataclass(frozen=True)
class WrongGrid:
    rows: int
    columns: int
    paths: list[str]  # of the cells in which a few, most and all elements are wrong
    caption: str
    down: str
    across: str


def wrong_grid(wrong: WrongMap) -> WrongGrid:
    width, height = (wrong.shape or [1])[-1], math.prod(wrong.shape[:-1])
    (high, wide), paths = wrong.cell, ["", "", ""]
    for row, counts in enumerate(wrong.counts):
        sizes = [min(high, height - row * high) * min(wide, width - i * wide) for i in range(len(counts))]
        levels = [(n > 0) + (2 * n > size) + (n == size) for n, size in zip(counts, sizes, strict=True)]
        column = 0
        for level, run in groupby(levels):
            length = len(list(run))
            if level:
                paths[level - 1] += f"M{column} {row}h{length}v1h-{length}z"
            column += length
    total = sum(map(sum, wrong.counts))
    return WrongGrid(
        len(wrong.counts),
        len(wrong.counts[0]),
        paths,
        f"{wrong.output} {wrong.shape}: {total:,} of {width * height:,} wrong",
        f"{' × '.join(wrong.axes[:-1])} 0–{height - 1}" if wrong.axes[:-1] else "",
        f"{''.join(wrong.axes[-1:])} 0–{width - 1}",
    )


@dataclass(frozen=True)
class LayerBlock:
    """Some layers side by side. Each row has a name, and each cell its classes and its title."""

    ticks: list[tuple[str, int]]  # a layer, and the columns that its label spans
    rows: list[tuple[str, list[tuple[str, str]]]]


@dataclass(frozen=True)
class LayerGrid:
    blocks: list[LayerBlock]
    least: str
    most: str


def layer_grid(layers: LayerMap, run: Run, names: dict[int, str]) -> LayerGrid:
    """Lays out a map. Its shades span the errors of the cells that passed, which a failure would flatten."""
    kind = layers.kind
    passed = [cell.errors[kind] for cell in layers.cells.values() if kind in cell.errors and not cell.failed]
    passed = [each for each in passed if math.isfinite(each)] or [0]
    least, most = min(passed), max(passed)

    def paint(layer: int | None, part: str) -> tuple[str, str]:
        if not (cell := layers.cells.get((layer, part))):
            return "", ""
        error = cell.errors.get(kind, least)
        shade = min(int(SHADES * min((error - least) / (most - least), 1)), SHADES - 1) if most > least else 0
        look = "x" if cell.failed else "k" if cell.known else f"s{shade}" if cell.covered else "u"
        title = f"{place(layer, part)}: {_cell_summary(cell, kind, names)}"
        return look + (" n" if cell.last == run.number else ""), title

    columns = sorted({layer for layer, _ in layers.cells}, key=lambda layer: (layer is None, layer))
    parts = list(dict.fromkeys(part for _, part in layers.cells))
    size = math.ceil(len(columns) / math.ceil(len(columns) / _LAYERS_IN_A_BLOCK))
    blocks = []
    for start in range(0, len(columns), size):
        some, step = columns[start : start + size], 5 if size > 12 else 1
        ticks = [
            ("–" if some[i] is None else str(some[i]), len(some[i : i + step]))
            for i in range(0, len(some), step)
        ]
        blocks.append(LayerBlock(ticks, [(part, [paint(layer, part) for layer in some]) for part in parts]))
    return LayerGrid(blocks, figure("rrmse", least), figure("rrmse", most))


def place(layer: int | None, part: str) -> str:
    return part if layer is None else f"layer {layer} {part}"


def _cell_summary(cell: Cell, kind: str, names: dict[int, str]) -> str:
    if not cell.covered:
        return "passed over" if cell.passed_over == cell.units else "never run"
    words = ["failed"] if cell.failed else ["known failure"] if cell.known else []
    words += [f"RRMSE {figure('rrmse', cell.errors[kind])}"] if kind in cell.errors else []
    words += [f"{cell.covered} of {cell.units} matrices"] if cell.units > 1 else []
    words += [f"run {names[cell.last]}"] if cell.last in names else []
    return ", ".join(words)

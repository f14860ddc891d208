"""The search for the changes to a tape that give a kernel's wrong values on one case.

It tries families of faults, the simplest first, and ends with the first family that gives those values.
The faults of that family which fit alike are all named, since the values cannot tell them apart.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from kernelproof._results.clues import Rank
from kernelproof.oracles._tape.model import Tape

from .address_faults import (
    lost_writes,
    wrong_loads,
    wrong_pairs,
    wrong_repeats,
    wrong_second_loads,
    wrong_stores,
)
from .argument_faults import wrong_arguments
from .arithmetic_faults import extra_steps, wrong_functions, wrong_operators
from .evaluation import Evaluation, work_of
from .fitted_functions import unknown_functions
from .fitted_indices import wrong_indices
from .fitted_numbers import wrong_numbers
from .graph import Graph
from .hypotheses import (
    DETAIL,
    Hypothesis,
    Program,
    StepFault,
    in_each_expression,
    in_several_expressions,
    in_some_iterations,
    in_turn,
)
from .judged_output import JudgedOutput
from .mask_faults import VAGUER, wrong_masks
from .reduction_faults import statistics_of_tiles, wrong_reductions
from .resemblance import Evidence, Fit, Resemblance
from .wiring_faults import (
    left_out_of_one_path,
    misplaced_operations,
    mistaken_inputs,
    mistaken_values,
    pairs_left_out,
)

_MOST_WORK = 1 << 29  # for each list of hypotheses: about a second
_LEAST_TRIALS = 50
_CLOSER = 0.02  # by which one fit must beat another to rule it out
_MOST_BY_PLACES = 8  # faults that may fit where only places tell
_Family = Sequence[Iterable[Hypothesis]]  # each of its lists gets the same work
_Fits = dict[str, Fit]


def search(
    trace: Callable[[Sequence[Any]], Tape],
    operands: Sequence[Any],
    outputs: Sequence[JudgedOutput],
    earlier: Collection[str] | None = None,
    takes_weak: bool = True,
) -> tuple[dict[str, int], bool] | None:
    """Gives each explanation with its rank, and whether the evidence was weak. Gives None for no search.

    What `earlier` cases of the kernel have found is tried first. If they were searched in vain, this search
    is shorter.
    """
    resemblance = Resemblance(outputs)
    is_weak = resemblance.evidence is not Evidence.MANY_VALUES
    if resemblance.evidence is None or (is_weak and not takes_weak):
        return None
    tape = trace(operands)
    alike = [tape.steps[each].shape for each in tape.outputs] == [each.got.shape for each in outputs]
    if not alike or work_of(tape) * _LEAST_TRIALS > _MOST_WORK:
        return None
    with torch.inference_mode():
        graph = Graph(tape, [each.expected.name for each in outputs])
        first_wrong = tuple(index for each in outputs for index in each.first_wrong if index)
        program = Program(graph, Evaluation(graph.tape, operands), operands, trace, first_wrong)
        if resemblance.share([program.plain.values[each] for each in graph.outputs]) > 0.5:
            return None  # float32 torch is wrong in the same way, so any idle change would fit
        fits = _best(program, resemblance, earlier, _MOST_WORK) if earlier else {}
        if not _is_settled(fits):
            was_in_vain = earlier is not None and not earlier
            fits = _best(program, resemblance, None, _MOST_WORK // 6 if was_in_vain else _MOST_WORK)
    for exact, vague in VAGUER:
        fits = {w: fit for w, fit in fits.items() if exact not in w or w.replace(exact, vague) not in fits}
    if resemblance.evidence is Evidence.PLACES:  # which have no noise, but tell no stride
        fits = {words.partition(DETAIL)[0]: fit for words, fit in fits.items() if fit == max(fits.values())}
        fits = fits if len({words.rstrip("0123456789") for words in fits}) <= _MOST_BY_PLACES else {}
    return dict(_ranked(fits, resemblance.evidence)), is_weak


def _families(program: Program, resemblance: Resemblance) -> Iterator[_Family]:
    """Yields the families in their order. Each is made only as far as it is tried."""
    graph = program.graph
    values, arrays = graph.values(), [each for each in graph.operands if graph.size(each) > 1]
    loads, stores, extras = (partial(each, program) for each in (wrong_loads, wrong_stores, extra_steps))

    def of_a_step(index: int) -> Iterator[StepFault]:
        kinds = (wrong_operators, wrong_masks, wrong_reductions, wrong_repeats)
        return chain(*(each(program, index) for each in kinds))

    writes = in_each_expression(graph, graph.outputs, partial(lost_writes, program))
    yield [chain(writes, wrong_functions(program)), in_each_expression(graph, graph.live, of_a_step)]
    addresses = [in_each_expression(graph, [each], loads) for each in arrays]
    if resemblance.evidence is Evidence.PLACES:
        # The gaps of a strided operand hold NaN, so a wrong load is then likelier than a missing store.
        has_gaps = any(not x.flags.forc for x in program.operands if isinstance(x, np.ndarray))
        written = [in_each_expression(graph, graph.outputs, stores)]
        yield addresses + written if has_gaps else written + addresses
        yield [in_each_expression(graph, values, extras)]
        return
    yield [mistaken_values(program), mistaken_inputs(program)]
    yield [misplaced_operations(program)]
    yield [in_each_expression(graph, values, extras)]
    yield [in_turn(*addresses), in_each_expression(graph, graph.outputs, stores)]
    yield [
        chain(wrong_pairs(program), statistics_of_tiles(program), pairs_left_out(program)),
        in_several_expressions(graph, graph.live, of_a_step),
    ]
    yield [wrong_numbers(program, resemblance)]
    yield [*wrong_arguments(program), left_out_of_one_path(program)]
    yield [
        in_several_expressions(graph, graph.operands, extras),
        in_several_expressions(graph, arrays, loads),
        in_several_expressions(graph, graph.outputs, stores),
    ]
    yield [in_some_iterations(graph, graph.of_kind("add", "multiply"), partial(wrong_operators, program))]
    second_loads = partial(wrong_second_loads, program)
    yield [
        in_turn(*(in_each_expression(graph, each, second_loads) for each in graph.expressions(graph.live)))
    ]
    inner = [
        i for i in graph.live if i not in graph.operands and graph.size(i) > 1 and _is_addressed(graph, i)
    ]
    yield [in_turn(*(in_each_expression(graph, each, loads) for each in graph.expressions(inner)))]
    if resemblance.evidence is Evidence.MANY_VALUES:
        yield [wrong_indices(program, resemblance)]
        yield [unknown_functions(program, resemblance)]


def _is_addressed(graph: Graph, index: int) -> bool:
    """Says whether a kernel would index this value anew: a view, a table, or what it stores on its way."""
    step = graph.steps[index]
    if step.op == "reshape":
        return index in graph.outputs or len(step.shape) > 1 < min(step.shape)
    return step.op in ("constant", "strided", "index", "spread", "dot", "sum", "max", "gather", "attention")


def _best(program: Program, resemblance: Resemblance, only: Collection[str] | None, work: int) -> _Fits:
    """Gives the fits of the first family that no later one clearly beats."""
    best: _Fits = {}
    for family in _families(program, resemblance):
        fits: _Fits = {}
        for words, fit in chain(*(_fits(program, resemblance, each, only, work) for each in family)):
            fits[words] = max(fit, fits.get(words, fit))
        if fits and (not best or _beats(max(fits.values()), max(best.values()))):
            best = {words: fit for words, fit in fits.items() if not _beats(max(fits.values()), fit)}
        if _is_settled(best):
            break
    return best


def _fits(
    program: Program,
    resemblance: Resemblance,
    hypotheses: Iterable[Hypothesis],
    only: Collection[str] | None,
    work: int,
) -> Iterator[tuple[str, Fit]]:
    plain = program.plain
    plain.work = 0
    for words, trial in hypotheses:
        if plain.work > work:
            return
        is_wanted = only is None or words.partition(DETAIL)[0] in only
        if is_wanted and (fit := resemblance.fit(trial() if callable(trial) else plain.outputs(trial))):
            yield words, fit


def _beats(one: Fit, other: Fit) -> bool:
    return (one.is_whole, one.closeness - _CLOSER) > other


def _is_settled(fits: _Fits) -> bool:
    return bool(fits) and not _beats(Fit(True, 1.0), max(fits.values()))


def _ranked(fits: _Fits, evidence: Evidence) -> Iterator[tuple[str, int]]:
    for words, fit in fits.items():
        flags = Rank.IN_PART * (not fit.is_whole) + Rank.WEAK * (evidence is not Evidence.MANY_VALUES)
        general, has_detail, detail = words.partition(DETAIL)
        yield general + detail, flags + (Rank.WITH_A_NUMBER if has_detail else Rank.AS_IT_STANDS)
        if has_detail and evidence is Evidence.MANY_VALUES:  # to few values, some number can always be fitted
            yield general, flags + Rank.WITH_ANY_NUMBER

"""What a result's failed cases, taken together, say of their cause."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from itertools import product
from typing import Any

from kernelproof._model.result import CaseResult, Result

RACE = "race"  # the kind of a case's clue that says that its outputs change from call to call
_MOST_NAMED = 3  # of the faults that give the same values
_MOST_ALIKE = 8  # such faults, past which none is named
_TRIED_BY = {"views": "the layout of its operands", "state": "the calls that came before"}
_MOST_COMPARED = 300  # failed cases, and as many that passed
_NUMBER = re.compile(r"(?<![\w`])-?\d[\d.]*(e[-+]?\d+)?")
_SUBJECT = re.compile(
    r"((?:the output )?`[^`]*`(?: in `[^`]*`)?(?: \(its \w+\))?) (?!and |in )(.*)", re.DOTALL
)
_SIZES = re.compile(r"(?:\d+, )+\d+ or \d+")
_PADDED_TWICE = re.compile(r"\b([a-z ]+ to )(a multiple of [\d, or]+\d), or \1a power of two")
_NAME_IN_ID = re.compile(r"probe-(repeats-and-reused-buffers|[a-z]+-views|refuses-\w+)")
_OF_RANGE = re.compile("tiny|small(?!-int)|large|huge|outliers|magnitude|unequal|far-from|amax")
_OF_NUMBERS = "other-numbers"
_ORDINARY = ("bank", "call", "example")


class Rank(IntEnum):
    """An explanation's rank is one of the first four, and is lower the less it leaves to be fitted."""

    CATALOGUED = -1
    AS_IT_STANDS = 0
    WITH_A_NUMBER = 2
    WITH_ANY_NUMBER = 3
    IN_PART = 4  # is added where the change would also spoil elements that are right
    WEAK = 8  # is added where one case has too few wrong values to rule out chance


def clues(result: Result) -> dict[str, str]:
    """Gives a sentence under each heading on which the cases have something to say."""
    failed = [case for case in result.cases if case.findings and not case.known]
    passed = [case for case in result.cases if case.verdict == "pass"]
    found = {
        "likely fault": None if result.diagnosis else likely_fault(failed),
        "wrong elements": "; ".join(_shared_by_elements(failed)),
        "failed cases": "; ".join(_shared_by_cases(failed, passed)),
        "nearest pass": _nearest_pass(failed, passed),
    }
    return {heading: sentence for heading, sentence in found.items() if sentence}


def likely_fault(failed: list[CaseResult]) -> str | None:
    """Names what gives the kernel's wrong values in two of three cases that were examined, or more."""
    if races := [case.clues[RACE] for case in failed if case.clues and RACE in case.clues]:
        return races[0]  # a lost update gives the values of a dropped term, so values tell nothing
    examined = [case for case in failed if case.explanations is not None]
    if any(case.searched and case.explanations for case in examined):  # the catalogue's faults are refuted
        examined = [case for case in examined if case.searched]
    # Any one probe may be so regular that a number can be fitted to it in many places.
    may_fit = len(examined) > 1 or all(case.probe in _ORDINARY for case in examined)
    ranks: dict[str, list[int]] = {}
    for words, rank in (each for case in examined for each in (case.explanations or {}).items()):
        is_unfitted = rank in (Rank.CATALOGUED, Rank.AS_IT_STANDS, Rank.IN_PART)
        if is_unfitted or (may_fit and (rank < Rank.WEAK or len(examined) > 1)):
            ranks.setdefault(words, []).append(rank - Rank.WEAK if rank >= Rank.WEAK else rank)
    scores = {
        words: (max(*its, 0), -len(its), max(its))
        for words, its in ranks.items()
        if 3 * len(its) >= 2 * len(examined)
    }
    if not scores:
        return None
    rank, count, _ = best = min(scores.values())
    alike = [words for words, score in scores.items() if score == best]
    # A constant of the formula is likelier to be wrong than a new factor with the same effect is to be there.
    if len(names := _joined(sorted(alike, key=lambda words: "has a wrong value" not in words))) > _MOST_ALIKE:
        return None
    names = _first(names, "another change with the same values")
    part = ", in the wrong elements only" if rank >= Rank.IN_PART else ""
    cases = f"{-count} of {len(examined)} cases" if len(examined) > 1 else "the one case"
    return f"{_without_repeats('; or '.join(names))}{part} (this gives the wrong values of {cases} examined)"


def _without_repeats(sentence: str) -> str:
    """Says a list of sizes only once, and so too the words that come before two sizes of a padding."""
    sentence = _PADDED_TWICE.sub(r"\1\2, or to a power of two", sentence)
    return _SIZES.sub(
        lambda its: "the same" if its[0] in _SIZES.findall(sentence[: its.start()]) else its[0], sentence
    )


def _joined(names: list[str]) -> list[str]:
    """Joins the sentences that differ only in their last number, in their subject, or in what follows it."""
    by_start: dict[str, list[str]] = {}
    for name in names:
        start, _, last = name.rpartition(" ")
        by_start.setdefault(start if last.isdigit() else name, []).extend([last] * last.isdigit())
    by_words: dict[str, list[str]] = {}
    for name in (f"{start} {_either(ends)}".rstrip() for start, ends in by_start.items()):
        found = _SUBJECT.fullmatch(name)
        by_words.setdefault(found[2] if found else name, []).extend([found[1]] if found else [])
    by_subject: dict[str, list[str]] = {}
    for words, subjects in by_words.items():
        subject = _either(_first(subjects, "a step like these"))
        by_subject.setdefault(subject or words, []).extend([words] * bool(subjects))
    return [f"{s} {', or '.join(_first(words, 'the like'))}".rstrip() for s, words in by_subject.items()]


def _first(alternatives: list[str], for_the_rest: str) -> list[str]:
    return (
        alternatives if len(alternatives) <= _MOST_NAMED else [*alternatives[: _MOST_NAMED - 1], for_the_rest]
    )


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _shared_by_elements(failed: list[CaseResult]) -> Iterator[str]:
    """Yields the commonest clue of each kind, if a third of the cases with wrong elements have such a one."""
    wrong = [case.clues for case in failed if case.clues is not None]
    for kind in dict.fromkeys(kind for each in wrong for kind in each if kind != RACE):
        said = [each[kind] for each in wrong if kind in each]
        form, count = Counter(_NUMBER.sub("", each) for each in said).most_common(1)[0]
        if 3 * count >= len(wrong):
            words, same = Counter(each for each in said if _NUMBER.sub("", each) == form).most_common(1)[0]
            others = f", and with other numbers in {count - same}" if count > same else ""
            subject = "those" if words.startswith("of ") else "they"
            yield f"{subject} {words}" + f" (in {same} of {len(wrong)} cases{others})" * (len(wrong) > 1)


def _shared_by_cases(failed: list[CaseResult], passed: list[CaseResult]) -> Iterator[str]:
    probes = list(dict.fromkeys(case.probe for case in failed))
    if not probes or not all(probes):
        return
    # A pass clears a size only where its values could have shown the fault.
    alike = [case for case in passed if case.probe in probes]
    for name in failed[0].shape:
        bad, good = ([case.shape.get(name) for case in cases] for cases in (failed, alike))
        if words := _separation(name, set(map(_hashable, bad)), set(map(_hashable, good)) - {None}):
            yield words
    others = {case.probe for case in passed} - set(probes)
    if len(others) > len(probes) and set(probes).isdisjoint(_ORDINARY):
        names = list(dict.fromkeys(map(_probe_name, failed)))
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        yield f"only these probes fail: {', '.join(names[:4])}{more}"
        if all(_OF_NUMBERS in each for each in probes):
            yield "it may ignore a float argument, and have the example's value built in"
        elif probes == ["large-offset"]:
            yield "look for a difference that cancels, such as a variance taken as E[x²] - E[x]²"
        elif all(_OF_RANGE.search(each) or _OF_NUMBERS in each for each in probes):
            yield "since ordinary values pass, look for a clamp, an epsilon, or a step with too little range"


def _probe_name(case: CaseResult) -> str:
    """Gives the name that the case's id shows. For some probes, `probe` holds only their kind."""
    found = _NAME_IN_ID.match(case.id)
    return found[1] if found else case.probe


def _hashable(size: Any) -> Any:
    return tuple(size) if isinstance(size, list) else size


def _separation(name: str, bad: set[Any], good: set[Any]) -> str | None:
    """Gives a rule on one dimension that holds for every failed case, and for none that passed."""
    if not good or bad & good:
        return None
    if all(isinstance(each, str) for each in bad):
        return f"all have {name} {_either(sorted(bad))}, and {_either(sorted(good))} passes"
    if len(bad | good) < 4 or not all(isinstance(each, int) for each in bad | good):
        return None
    least, most = min(bad), max(bad)
    if least > max(good):
        return f"all have {name} of {least} or more, and up to {max(good)} passes"
    if most < min(good):
        return f"all have {name} of {most} or less, and from {min(good)} up passes"
    if len(bad) > 1 and not any(least <= each <= most for each in good):
        return f"all have {name} from {least} to {most}, and sizes on both sides pass"
    for words, is_ragged in (("no", True), ("a", False)) if min(len(bad), len(good)) > 2 else ():
        tiles = (2**power for power in range(1, 11))
        fitting = [
            t for t in tiles if all((size % t > 0) == (is_ragged == (size in bad)) for size in bad | good)
        ]
        if fitting:
            return (
                f"in all, {name} is {words} multiple of {_either(list(map(str, fitting)))}, and others pass"
            )
    return None


def _nearest_pass(failed: list[CaseResult], passed: list[CaseResult]) -> str | None:
    """Gives the closest pair of a pass and a failure. One that differs in one size is best."""

    def distance(pair: tuple[CaseResult, CaseResult]) -> tuple[int, bool, float]:
        bad, good = pair
        names = _differing(bad, good)
        apart = sum(_apart(bad.shape.get(name), good.shape.get(name)) for name in names)
        return len(names) + (bad.probe != good.probe), bad.probe != good.probe, apart

    ends = ([case for case in cases if case.probe and case.probe != "refusal"] for cases in (failed, passed))
    some = (each[:: len(each) // _MOST_COMPARED + 1] for each in ends)
    pairs = ((bad, good) for bad, good in product(*some) if bad.id != good.id)  # a hunt varies one case
    if not (nearest := min(pairs, key=distance, default=None)):
        return None
    bad, good = nearest
    sizes = [f"{name} {_size(good, name)} for {_size(bad, name)}" for name in _differing(bad, good)]
    is_only_kind = all(each.probe == bad.probe for each in failed)
    cause = _TRIED_BY[bad.probe] if is_only_kind and bad.probe in _TRIED_BY else "other values"
    rest = [cause] if bad.probe != good.probe or not sizes else []
    return f"{good.id}, which differs from {bad.id} in {' and '.join(sizes + rest)}"


def _differing(one: CaseResult, other: CaseResult) -> list[str]:
    return [name for name in one.shape | other.shape if one.shape.get(name) != other.shape.get(name)]


def _apart(one: Any, other: Any) -> float:
    both = [math.prod(each) if isinstance(each, list) else each for each in (one, other)]
    return (
        abs(math.log(both[0]) - math.log(both[1])) if all(isinstance(x, int) and x > 0 for x in both) else 1
    )


def _size(case: CaseResult, name: str) -> str:
    size = case.shape.get(name, "left open")
    return f"a list of {len(size)}" if isinstance(size, list) and len(size) > 8 else str(size)

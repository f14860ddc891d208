"""The hardware and libraries of a run. On a cluster there may be several of each."""

from collections.abc import Iterable, Iterator

from kernelproof._model.environment import EMULATED, Environment
from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, environment_from

from .earlier import has_run
from .model import RunChange

_USED = """
    SELECT content FROM environments WHERE number IN (
        SELECT environment FROM cases JOIN details USING (number)
        WHERE result = ? AND verdict != 'skipped')"""


def environments(reader: Reader, pairs: Iterable[Pair]) -> list[Environment]:
    """Gives the places where cases ran, or else where the kernels were loaded."""
    pairs = list(pairs)
    used = {content for pair in pairs for (content,) in reader.query(_USED, pair.number)}
    found = [environment_from(content) for content in sorted(used)] or [pair.environment for pair in pairs]
    return [each for each in found if each]


def hardware(found: list[Environment]) -> list[str]:
    """Names the devices. An emulated one has its architecture in its name, and is no such hardware."""
    return sorted({e.device_name + (f" ({e.architecture})" if _is_gpu(e) else "") for e in found})


def _is_gpu(environment: Environment) -> bool:
    return bool(environment.architecture) and environment.device not in ("cpu", *EMULATED)


def versions(found: list[Environment]) -> dict[str, str]:
    each: dict[str, set[str]] = {}
    for environment in found:
        for name, version in environment.versions.items():
            each.setdefault(name, set()).add(version)
    return {name: " and ".join(sorted(each[name])) for name in sorted(each)}


def machine_changes(reader: Reader, then: list[Pair], now: list[Pair]) -> Iterator[RunChange]:
    """Yields the changes over the results that ran both times, since a kernel brings its own libraries."""
    ran = [{p.track for p in pairs if has_run(p)} for pairs in (then, now)]
    shared = ran[0] & ran[1]
    before, after = (
        environments(reader, (p for p in pairs if not shared or p.track in shared)) for pairs in (then, now)
    )
    if not before or not after:
        return
    if hardware(before) != hardware(after):
        yield RunChange("hardware", f"{' and '.join(hardware(before))} → {' and '.join(hardware(after))}")
    old, new = versions(before), versions(after)
    for name in sorted(old.keys() | new.keys() if shared else old.keys() & new.keys()):
        if old.get(name) != new.get(name):
            yield RunChange("version", f"{name} {old.get(name, 'absent')} → {new.get(name, 'absent')}")

"""Which earlier run a run is compared with."""

from dataclasses import dataclass

from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run

_CANDIDATES = 14


@dataclass(frozen=True)
class _Profile:
    ran: set[int]  # tracks
    places: set[tuple[str, str]]
    banks: set[str]
    devices: set[str]


def choose_earlier(reader: Reader, run: Run, before: list[Run]) -> Run | None:
    """Gives the most alike of the campaign's last few runs, or else of others that ran some of the same.

    So a run that was cut short, narrowed to one contract or made on another machine is passed over.
    """
    now = _profile(reader, run)
    own = [each for each in before if each.campaign == run.campaign][-_CANDIDATES:]
    ranked = []
    for each in own or before[-_CANDIDATES:]:
        then = _profile(reader, each)
        shared = len(now.ran & then.ran)
        if own or shared:
            same_files = len(now.places & then.places)
            alike = (now.banks == then.banks, shared, now.devices == then.devices, same_files)
            ranked.append(((shared > 0, bool(then.ran), each.ended is not None, *alike, each.number), each))
    return max(ranked, key=lambda each: each[0])[1] if ranked else None


def has_run(pair: Pair) -> bool:
    return pair.status != "skipped"


def _profile(reader: Reader, run: Run) -> _Profile:
    pairs = [pair for pair in reader.pairs(run) if has_run(pair) or pair.pending]
    return _Profile(
        {pair.track for pair in pairs},
        {pair.places for pair in pairs},
        {bank.name for bank in reader.banks(run)},
        {pair.environment.device_name for pair in pairs if pair.environment},
    )

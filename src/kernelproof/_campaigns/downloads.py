"""Saying how much a run is going to fetch from the hub, before it fetches any weights."""

from collections.abc import Iterator

from kernelproof._running.prepared import PreparedCase, one_blas_thread
from kernelproof._store import history
from kernelproof._store.reader import Reader
from kernelproof._store.records import Run
from kernelproof._text import size_in_words
from kernelproof.fixtures._bank import Bank

from .campaign import Campaign
from .rotation import find_planned

_MOST_REHEARSED = 500  # cases; the rest are taken to be like them


def announce_downloads(store: Reader, run: Run, campaign: Campaign, banks: list[Bank]) -> Iterator[str]:
    for bank in banks:
        if size := _size(store, run, campaign, bank):
            more = " for its first cases, and more as time allows" if campaign.minutes else ""
            yield f"This run fetches up to {size_in_words(size)} of {bank.name}{more}."


@one_blas_thread
def _size(store: Reader, run: Run, campaign: Campaign, bank: Bank) -> float:
    """Builds the planned cases on made-up values, to see which rows they read."""
    if not bank.hub or bank.hub.is_whole_here:
        return 0
    contracts = {contract.name: contract for contract, _ in campaign.selection.pairs}
    names = {pair.number: pair.contract for pair in store.pairs(run)}
    planned = history.pending(store, run, 0, -1)
    cases = list(dict.fromkeys((names[each.result], each.id) for each in planned if each.bank == bank.name))
    sample = cases[:: len(cases) // _MOST_REHEARSED + 1]
    with bank.hub.rehearsal() as blocks:
        for name, case in sample:
            PreparedCase.of(contracts[name], find_planned(contracts[name], case), bank)
    return sum(blocks.values()) * len(cases) / max(len(sample), 1)

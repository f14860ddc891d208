"""One `kernelproof campaign`, from its store and its run id to the end of its sitting."""

import os
import secrets
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from kernelproof._errors import InputError
from kernelproof._running.runner import Progress
from kernelproof._schema.project import chosen_bank
from kernelproof._store.claim import claim
from kernelproof._store.records import BankRecord, Pair, Run
from kernelproof._store.writer import Writer
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._locate import open_bank

from . import ray_cluster, start
from .campaign import Campaign
from .fingerprints import bank_fingerprint
from .lane import Lane
from .planning import Planner
from .pool import LocalPool, Pool
from .ray_pool import RayPool
from .remote import Brief
from .sitting import Sitting
from .station import Loaded


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def check_run_id(run_id: str) -> None:
    if not run_id.strip() or not run_id.isprintable() or len(run_id) > 200:
        raise InputError("--run-id must be from 1 to 200 printable characters")


def _plain(bank: str) -> str:
    """A bank's history goes by its name, which must not depend on the current folder."""
    return os.path.abspath(bank) if bank.startswith(".") else bank


@dataclass
class Conductor:
    """Bad input shows when it is made, before any store is touched."""

    campaign: Campaign
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.ray is not None:
            if self.campaign.options.device not in (None, "auto", "cpu", "cuda"):
                raise InputError("with --ray each worker has its own GPU, so --device is cpu or cuda")
            ray_cluster.check_address(self.ray)
        banks = [open_bank(_plain(name)) for name in self.campaign.banks] or [open_bank(chosen_bank(None))]
        self._banks: list[Bank] = list({bank.name: bank for bank in banks}.values())
        self._records = [BankRecord(bank.name, bank.origin, bank_fingerprint(bank)) for bank in self._banks]
        self._pairs: list[Pair] = start.pairs_of(self.campaign)

    def conduct(
        self, store: Writer, run_id: str, words: list[str], progress: Progress, tell: Callable[[str], None]
    ) -> None:
        """`words` are the command that resumes the run."""
        with claim(store.path, run_id):
            if run := store.find(run_id):
                start.check_same(store, run, self.campaign, self._pairs, self._records)
                if run.ended:
                    tell(f"Run {run_id} finished at {run.ended}; nothing is run again.")
                    return
            with closing(self._pool(tell)) as pool:
                loaded = pool.load()
                if run:
                    start.check_same_place(store, run, loaded, self._pairs)
                    tell(f"Resuming run {run_id}: {sum(p.pending for p in store.pairs(run))} cases are left.")
                else:
                    run = self._begin(store, run_id, shlex.join(words), loaded)
                    tell(f"Run {run_id} has begun.")
                Sitting(self._planner(store, run), self._lanes(store, run), pool, self.campaign.minutes).work(
                    progress
                )

    def _pool(self, tell: Callable[[str], None]) -> Pool:
        pairs, options = self.campaign.selection.pairs, self.campaign.options
        if self.ray is None:
            return LocalPool(pairs, self._banks, options)
        return RayPool(self.ray, Brief(os.getcwd(), self._pairs, self._records, options), tell)

    def _planner(self, store: Writer, run: Run) -> Planner:
        return Planner(store, run, self._banks, self.campaign.options, self.campaign.minutes is not None)

    def _begin(self, store: Writer, run_id: str, command: str, loaded: Loaded) -> Run:
        campaign, selection = self.campaign, self.campaign.selection
        named = {
            "contracts": list(selection.named_contracts),
            "kernels": list(map(campaign.label, selection.named_kernels)),
        }
        notices = [bank.notice for bank in self._banks if bank.notice]
        run = Run(run_id, campaign.name, command, campaign.settings | {"folder": os.getcwd()}, named, notices)
        with store.transaction():
            run = store.begin(run, self._records, [start.placed(pair, loaded) for pair in self._pairs])
            planner, pairs = self._planner(store, run), store.pairs(run)
            for contract, _ in selection.pairs:
                planner.first(contract, [p for p in pairs if p.contract == contract.name and not p.reason])
        return run

    def _lanes(self, store: Writer, run: Run) -> list[Lane]:
        contracts = {contract.name: contract for contract, _ in self.campaign.selection.pairs}
        sources = {pair.kernel: pair.kernel_source for pair in self._pairs}
        return [
            Lane(
                store,
                run,
                replace(pair, kernel_source=sources[pair.kernel]),
                contracts[pair.contract],
                self.campaign.options,
            )
            for pair in store.pairs(run)
        ]

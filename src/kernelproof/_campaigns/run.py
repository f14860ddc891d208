"""One `kernelproof campaign`, from its store and its run id to the end of its work."""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._running.runner import Progress
from kernelproof._schema.project import chosen_bank
from kernelproof._store.claim import claim
from kernelproof._store.database import check_place
from kernelproof._store.log import write_ahead
from kernelproof._store.records import BankRecord, Pair, Run
from kernelproof._store.writer import Writer, open_writer
from kernelproof._text import counted
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._locate import DEFAULT_BANK, open_bank

from . import ray_cluster, start
from .campaign import Campaign
from .case_runner import CaseRunner, Loaded, Stopped
from .downloads import announce_downloads
from .fingerprints import bank_fingerprint, last_writes
from .footprints import Footprints
from .pair_progress import PairProgress
from .planning import Planner
from .ray_pool import Pool, RayPool
from .remote import WorkerSetup
from .scheduler import Scheduler

Tell = Callable[[str], None]


@dataclass(frozen=True)
class CommandLine:
    """What the command line says beside the campaign."""

    store: Path
    run_id: str
    command: str  # that resumes the run
    ray: str | None = None


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def run_campaign(campaign: Campaign, given: CommandLine, progress: Progress, tell: Tell) -> None:
    """Begins or resumes a run. When this returns, the store holds the run, finished or not."""
    if not given.run_id.strip() or not given.run_id.isprintable() or len(given.run_id) > 200:
        raise InputError("--run-id must be from 1 to 200 printable characters")
    check_place(given.store)
    if given.ray is not None:
        if (campaign.options.device or "").startswith("cuda:"):
            raise InputError("with --ray each worker has its own GPU, so --device is cuda, with no number")
        ray_cluster.check_address(given.ray)
    invocation = _Invocation(campaign, given, tell)
    try:
        invocation.run(progress)
    except (KeyboardInterrupt, Stopped, InputError) as cause:
        if not invocation.under_way:
            raise InputError(str(cause)) if isinstance(cause, Stopped) else cause from None
        if isinstance(cause, InputError):
            raise InputError(f"{cause} (what has ended is saved; to go on: {given.command})") from None
        tell(f"Run {given.run_id} stopped: {str(cause) or 'it was interrupted'}.")


class _Invocation:
    def __init__(self, campaign: Campaign, given: CommandLine, tell: Tell) -> None:
        self._campaign, self._given, self._tell = campaign, given, tell
        banks = [_open(name) for name in campaign.banks or [chosen_bank(None) or DEFAULT_BANK]]
        self._banks = list({bank.name: bank for bank in banks}.values())
        self._records = [BankRecord(bank.name, bank.origin, bank_fingerprint(bank)) for bank in self._banks]
        self._writes = last_writes(self._banks)
        self._pairs = start.pairs_of(campaign)
        self.under_way = False

    def run(self, progress: Progress) -> None:
        given = self._given
        with ExitStack() as outermost, ExitStack() as stack:
            # A kernel that does not load is to leave no new store behind.
            early = None if given.store.exists() else self._load(stack)
            store = stack.enter_context(open_writer(given.store))
            outermost.enter_context(claim(given.store, given.run_id))
            if run := store.find(given.run_id):
                start.check_same(store, run, self._campaign, self._pairs, self._records, self._writes)
            pool, loaded = early or self._load(stack)
            if run:
                start.check_same_place(store, run, loaded, self._pairs)
                footprints = Footprints(store, run, self._stored_pairs(store, run))
                start.check_same_files(run, footprints.changes(pool))
                if run.ended:
                    self._tell(f"Run {run.id} finished at {run.ended}; nothing is run again.")
                    return
                left = sum(pair.pending for pair in store.pairs(run))
                greeting = f"Resuming run {run.id}: {counted(left, 'case')} left."
            else:
                with store.transaction():
                    run = self._begin(store, loaded)
                    footprints = Footprints(store, run, self._stored_pairs(store, run))
                    footprints.begin(pool)
                greeting = f"Run {run.id} has begun."
            self.under_way = True
            for line in (*announce_downloads(store, run, self._campaign, self._banks), greeting):
                self._tell(line)
            stack.enter_context(write_ahead(store.connection, given.store))
            planner, trackers = self._planner(store, run), self._trackers(store, run)
            Scheduler(planner, trackers, pool, footprints, self._campaign.minutes).work(progress)

    def _load(self, stack: ExitStack) -> tuple[Pool, Loaded]:
        options, address = self._campaign.options, self._given.ray
        pool: Pool
        if address is None:
            pool = CaseRunner(self._campaign.selection.pairs, self._banks, options)
        else:
            pool = RayPool(address, WorkerSetup(os.getcwd(), self._pairs, self._records, options), self._tell)
        return pool, stack.enter_context(closing(pool)).load()

    def _planner(self, store: Writer, run: Run) -> Planner:
        campaign = self._campaign
        timed = campaign.minutes is not None
        return Planner(store, run, self._banks, campaign.options, timed, campaign.bank_shapes)

    def _begin(self, store: Writer, loaded: Loaded) -> Run:
        campaign, selection = self._campaign, self._campaign.selection
        named = {
            "contracts": list(selection.named_contracts),
            "kernels": list(map(campaign.label, selection.named_kernels)),
        }
        settings = campaign.settings | {"folder": os.getcwd(), start.WRITES: self._writes}
        run = Run(self._given.run_id, campaign.name, self._given.command, settings, named)
        run = store.begin(run, self._records, [start.with_environment(pair, loaded) for pair in self._pairs])
        planner = self._planner(store, run)
        for contract, _ in selection.pairs:
            planner.first(contract)
        return run

    def _stored_pairs(self, store: Writer, run: Run) -> list[Pair]:
        """Gives the run's pairs with today's paths, since a resumed run's files may have moved."""
        now = {(pair.contract, pair.kernel): pair for pair in self._pairs}
        return [
            replace(pair, contract_source=same.contract_source, kernel_source=same.kernel_source)
            for pair in store.pairs(run)
            for same in [now[pair.contract, pair.kernel]]
        ]

    def _trackers(self, store: Writer, run: Run) -> list[PairProgress]:
        contracts = {contract.name: contract for contract, _ in self._campaign.selection.pairs}
        pairs = self._stored_pairs(store, run)
        return [
            PairProgress(store, run, pair, contracts[pair.contract], self._campaign.options) for pair in pairs
        ]


def _open(bank: str) -> Bank:
    """Opens a bank under a name that does not depend on the current folder, as its history goes by that."""
    return open_bank(os.path.abspath(bank) if bank.startswith(".") else bank)

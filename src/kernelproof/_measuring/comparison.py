"""One contract's benchmark: candidates are timed only after they have passed it."""

from dataclasses import dataclass, field

from kernelproof._errors import InputError
from kernelproof._execution import machine, user_kernels
from kernelproof._model.contract import Contract
from kernelproof._model.environment import Environment
from kernelproof._model.result import Result
from kernelproof._running.runner import Runner
from kernelproof._running.selection import request_of
from kernelproof.kernels._parents import PARENTS
from kernelproof.kernels._registry import BUILTINS, Kernel, Unavailable

from .bench import Timing, alternate, capture, operand_sets, uncached_bytes


@dataclass
class Benchmark:
    contract: str
    kernel: str
    verdict: str  # of the contract
    environment: Environment | None
    reason: str | None = None  # why it was not timed
    shape: str | None = None
    source: str | None = None
    rotated_bytes: int = 0
    parent: str | None = None
    microseconds: dict[str, Timing] = field(default_factory=dict)  # of the candidate, parent and floor
    speed_up: float | None = None
    over_floor: float | None = None

    def lines(self) -> list[str]:
        if self.reason:
            return [f"{self.contract} on {self.kernel}: not timed: {self.reason}"]
        times = self.microseconds
        floor = f"{times['floor']}, over it {self.over_floor:.2f}" if self.over_floor else "needs Triton"
        return [
            f"{self.contract} on {self.kernel}, {self.shape}, "
            f"over {self.rotated_bytes / 1e6:.0f} MB of {self.source} weights",
            f"  candidate  {times['candidate']}",
            f"  parent     {times['parent']}, speed-up {self.speed_up:.2f}: {self.parent}",
            f"  floor      {floor}",
        ]


def compare(contract: Contract, results: list[Result], runner: Runner, parent: str | None) -> list[Benchmark]:
    found = [Benchmark(r.contract, r.kernel, r.verdict, r.environment, _why_untimed(r)) for r in results]
    if not (ready := [each for each in found if not each.reason]):
        return found
    device = machine.select_device(runner.options.device)
    sets = operand_sets(contract, runner.bank, device, runner.options.seed, uncached_bytes(device))
    if parent:
        trials = {"parent": capture(_load(parent, contract, device), sets.packed)}
    else:
        described, kernel = PARENTS[contract.operation.name].load()
        trials, parent = {"parent": capture(kernel, sets.unpacked)}, described
    try:
        from kernelproof.kernels._triton.floor import read_only

        trials["floor"] = capture(read_only, sets.weights)
    except (ImportError, ValueError):  # no Triton, or weights that are no whole number of words
        pass
    for each in ready:
        times = alternate(trials | {"candidate": capture(_load(each.kernel, contract, device), sets.packed)})
        each.shape, each.source, each.rotated_bytes = sets.shape, sets.source, sets.nbytes
        each.parent, each.microseconds = parent, times
        each.speed_up = times["parent"].median / times["candidate"].median
        each.over_floor = times["candidate"].median / times["floor"].median if "floor" in times else None
    return found


def untimed(found: list[Benchmark]) -> str | None:
    """Names the pairs that ran but were not timed, if there are any."""
    pairs = [f"{e.contract} on {e.kernel}" for e in found if e.reason and e.verdict != "skipped"]
    verb = "was" if len(pairs) == 1 else "were"
    return f"No evidence: {', '.join(pairs)} {verb} not timed." if pairs else None


def _why_untimed(result: Result) -> str | None:
    if result.verdict != "pass":
        return result.reason or "it does not pass its contract"
    if result.ran_on == "emulator":
        return "it ran on the emulator, whose speed says nothing of a GPU's; timing needs a GPU"
    if result.ran_on != "hardware" or not result.environment or result.environment.device == "cpu":
        return "timing needs a GPU"
    return next(
        (note for case in result.cases for note in case.notes if note.startswith("not checked in a graph")),
        None,
    )


def _load(kernel: str, contract: Contract, device: str) -> Kernel:
    try:
        return (
            BUILTINS[kernel].load(request_of(contract), device)
            if kernel in BUILTINS
            else user_kernels.load(kernel)
        )
    except Unavailable as reason:
        raise InputError(f"kernel {kernel} cannot run {contract.name}: {reason}") from None

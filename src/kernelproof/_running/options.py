"""The options of a run."""

import shlex
from dataclasses import dataclass

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import MOST_CASES, Contract
from kernelproof._model.environment import AUTO
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._locate import SYNTHETIC

DEFAULT_TIMEOUT = 60.0
ON_SYNTHETIC = "The weights were synthetic, as the default bank is out of reach."
ONE_CASE = "Only one case ran."


@dataclass(frozen=True)
class Options:
    bank: str | None = None
    device: str | None = None
    cases: int | None = None
    seed: int = 0
    case: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    known_failures: bool = True
    large: bool = False
    calls: str | None = None  # a folder of recorded calls, which take the place of all other cases
    scale_rule: str | None = None  # which the contracts have been pinned to

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"--seed must be at least 0, not {self.seed}")
        if not 0 <= (self.cases or 0) <= MOST_CASES:
            raise InputError(f"--cases must be from 0 to {MOST_CASES}, not {self.cases}")
        if not 0 < self.timeout < 1e7:
            raise InputError("--timeout must be a positive number of seconds, below 1e7")
        if self.device == "":  # as an unset variable of a shell gives
            raise InputError("--device is empty; name a device, or leave the option out")
        if self.calls == "":
            raise InputError("--calls is empty; name a folder, or leave the option out")

    def caveats(self, bank: Bank) -> list[str]:
        """Gives what a run's last line must add, since its verdict says less than that of a usual run."""
        if self.calls and not self.case:
            return ["Only recorded calls ran, and no probes."]
        if self.cases == 0 and self.case is None:
            return ["Only probes ran, on no weights."]
        caveats = [ONE_CASE] if self.case else []
        if self.bank is None and not self.calls and bank.name == SYNTHETIC:
            caveats.append(ON_SYNTHETIC)
        return caveats

    def repeat_command(self, contract: Contract, kernel: str, case: Case, bank: Bank, device: str) -> str:
        """Gives the command that runs one case again, on the device where it ran."""
        words = ["kernelproof", "check", contract.source, "--kernel", kernel]
        words += ["--calls", self.calls] if self.calls else ["--bank", bank.name]
        # `--device cpu` would keep a kernel off the GPU path that it takes by default.
        if self.device not in (None, AUTO) or device != "cpu":
            words += ["--device", device]
        words += ["--case", case.id]
        if self.scale_rule:
            words += ["--scale-rule", self.scale_rule]
        if self.timeout != DEFAULT_TIMEOUT:
            words += ["--timeout", f"{self.timeout:g}"]
        if not self.known_failures:
            words.append("--no-known-failures")
        return shlex.join(words)

"""A diagnosis taken one case at a time, with only names kept between them, to be stored or sent."""

from typing import Any

from kernelproof._execution.messages import Outcome
from kernelproof._results.model import CaseResult
from kernelproof._running.diagnosis import Diagnosis
from kernelproof._running.setting import Setting


class _Resumed(Diagnosis):
    def __init__(self, names: list[str] | None, setting: Setting, passed: bool = False) -> None:
        super().__init__()
        self._suspects = names and _variants(names, setting)
        self._passed = setting if passed else None

    @property
    def state(self) -> tuple[list[str] | None, bool]:
        return self._suspects and [each.name for each in self._suspects], self._passed is not None


def narrow(
    names: list[str] | None, setting: Setting, result: CaseResult, outcome: Outcome
) -> tuple[list[str] | None, bool]:
    """The suspects that fit this case too, or None if it says nothing; and whether it is a telling pass."""
    diagnosis = _Resumed(names if result.findings else None, setting)
    diagnosis.observe(setting, result, outcome)
    return diagnosis.state


def confirm(name: str, passed: Setting) -> str | None:
    return _Resumed([name], passed, passed=True).fault


def _variants(names: list[str], setting: Setting) -> list[Any]:
    from kernelproof._running.variants import variants_of  # only now, since it imports torch

    return [each for each in variants_of(setting.contract, "cpu") if each.name in names]

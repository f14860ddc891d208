"""What the reader of a result should be told beside it."""

from kernelproof._model.contract import Contract, MeasuredAccumulator
from kernelproof._model.result import Result
from kernelproof._schema.calibration import shipped_architectures
from kernelproof._schema.known_failures import mark_known, recorded_failures

from .options import Options
from .scope import scope_of


def notices_of(contract: Contract, result: Result, options: Options) -> list[str]:
    """Marks the known failures of a finished result, and gives what its reader should be told."""
    scope = scope_of(contract, result)
    mended = mark_known(result, contract, recorded_failures() if options.known_failures else [])
    if contract.choice:  # its few shapes say nothing of what its parent's show
        mended = [each for each in mended if any("@" in name for name in each.contracts)]
    notices = [_uncalibrated(contract, result), None if options.case else scope.notice]
    if not (options.case or options.calls or result.unchecked or scope.is_sample):
        notices += [
            f"A known failure of {result.kernel} now passes on {contract.name}: {each.reason}"
            for each in mended
        ]
    return list(filter(None, notices))


def fallback_notices(result: Result) -> list[str]:
    """Says how many cases of an emulated kernel passed without its machine code. It needs all the cases."""
    if not (result.emulated and result.passed_without_launch):
        return []
    return [
        f"{result.kernel} launched no machine code in {result.passed_without_launch} of the "
        f"{result.count('pass')} cases that it passed on {result.contract}, so those ran in torch on the CPU."
    ]


def _uncalibrated(contract: Contract, result: Result) -> str | None:
    """Gives the notice for a GPU whose sums were not measured. A CPU's float32 needs no measuring."""
    if not contract.operation.sums or not result.environment or result.ran_on != "hardware":
        return None
    here, named = result.environment.architecture, contract.implementation.accumulator
    if isinstance(named, MeasuredAccumulator):
        if named.architecture in (None, here or "cpu"):
            return None
        return f"{here or 'cpu'} is uncalibrated: {contract.name}'s accumulator is {named.architecture}'s."
    if here is None or here in shipped_architectures():
        return None
    return f"{here} is uncalibrated: the envelopes were not measured on it. Run `kernelproof calibrate`."

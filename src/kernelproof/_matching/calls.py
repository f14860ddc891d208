"""Choosing what `check --calls` runs: each recorded call, for each contract or torch reference."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kernelproof._errors import InputError
from kernelproof._execution import user_kernels
from kernelproof._execution.names import is_program
from kernelproof._running.recorded import recorded_cases
from kernelproof._running.selection import Selection, select
from kernelproof.kernels._registry import BUILTINS
from kernelproof.operations._formula.definition import Definition


def select_calls(names: Sequence[str], kernels: Sequence[str], place: str) -> Selection:
    """Gives the selection with its cases. Raises InputError for a damaged call, or one that does not fit."""
    if not names and (len(kernels) != 1 or kernels[0] in BUILTINS):
        raise InputError("name the contract or the torch reference that is to judge the recorded calls")
    references, cases = {}, {}
    for name in names:
        if function := _reference(name):
            from .reference_calls import reference_cases  # only now, since it imports torch

            if unfit := [each for each in kernels if each in BUILTINS or is_program(each)]:
                raise InputError(f"only a Python function of your own can be held to {name}, not {unfit[0]}")
            references[name], cases[name] = reference_cases(name, function, place)
    selection = select(names, kernels, references=references)
    others = (contract for contract in selection.contracts if contract.source not in references)
    return replace(selection, cases=cases | {each.source: recorded_cases(each, place) for each in others})


def _reference(name: str) -> Callable[..., Any] | None:
    """Gives the function that FILE.py:FUNCTION or MODULE:FUNCTION names, unless that is an operation."""
    if ":" not in name or os.path.exists(name):
        return None
    try:
        function = user_kernels.load(name)
    except InputError as error:
        raise InputError(str(error).removeprefix("kernel ")) from None
    return None if isinstance(function, Definition) else function

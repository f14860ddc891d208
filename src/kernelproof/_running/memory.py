"""Refusing a case that this machine cannot hold, before the system ends a process over it."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.environment import EMULATED
from kernelproof._text import size_in_words
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.operations._operation import Shape
from kernelproof.oracles._tape.footprint import largest_intermediate, size_of, while_evaluated
from kernelproof.oracles._tape.model import Step

from .cases import is_lean

_ALWAYS_FITS = 64 << 20
_MARGIN = 1.25  # for what one case leaves behind while the next is built
_BESIDE_A_GPU = 4  # copies of the operands and results that a kernel's process then holds
_JUDGING = 20  # bytes for each element of a sum, whose envelope is measured
_UNFUSED = 18  # bytes for each element by which a CPU kernel's largest value passes its largest operand
# For cgroup v2 and v1: the controller, where it is mounted, its limit, and the use that cannot be reclaimed.
_CGROUPS = (("", "", "memory.max", "anon"), ("memory", "memory", "memory.limit_in_bytes", "total_rss"))


class _Bytes(NamedTuple):
    """What a case takes for each byte or element of its tensors. benchmarks/memory.py measures it."""

    runner: int  # for each byte of an operand or a result: its copies, and the ends of an envelope
    kernel: int  # the same in a CPU kernel's process, which makes guarded and strided copies
    draft: int  # for each element of an operand that is drafted in float64


# A lean case is there for its size alone, with no bank, no strided copies and few calls.
_USUAL, _LEAN = _Bytes(6, 14, 40), _Bytes(2, 4, 24)


class DoesNotFit(InputError):
    """A case needs more memory than is free."""


def check_fits(contract: Contract, case: Case, bank: Bank | None = None, devices: Sequence[str] = ()) -> None:
    """Raises DoesNotFit if memory is short. `devices` has that of each kernel that is to run the case."""
    need = needed(contract, case, bank, devices)
    if need > _ALWAYS_FITS and need > (free := available()):
        raise DoesNotFit(
            f"contract {contract.name}: the case {case.id} needs about {size_in_words(need)} of memory, "
            f"and this machine has {size_in_words(free)} free; use a smaller shape"
        )


def needed(contract: Contract, case: Case, bank: Bank | None, devices: Sequence[str]) -> int:
    if case.kind == "call":  # its shape has no tape, and tells only the size of its largest tensor
        return case.shape.elements() * (100 + 50 * len(devices))
    shape = _shape_in_bank(case, bank) if bank and case.kind == "bank" else case.shape
    tape = contract.operation.formula.at(shape, contract.numerics)
    each = _LEAN if is_lean(contract, case.shape) else _USUAL
    operands = [step for step in tape.steps if step.op == "operand"]
    results = [tape.steps[index] for index in tape.outputs[: len(tape.outputs) - len(tape.in_place)]]
    stored, sizes = sum(map(_stored_bytes, operands + results)), list(map(size_of, operands))
    building = each.draft * sum(sizes) * contract.operation.drafts
    judging = while_evaluated(tape) + _JUDGING * sum(map(size_of, results)) * contract.operation.sums
    on_cpu = each.kernel * stored + _UNFUSED * max(largest_intermediate(tape) - max(sizes), 0)
    kernels = sum(on_cpu if device in ("cpu", *EMULATED) else _BESIDE_A_GPU * stored for device in devices)
    return int(_MARGIN * (each.runner * stored + max(building, judging) + kernels))


def available(root: Path = Path("/")) -> float:
    """Gives the bytes to be had without swapping, within the limits of a container or a job scheduler."""
    return max(min(_figure(root / "proc/meminfo", "MemAvailable:") * 1024, *_under_cgroups(root)), 0)


def _under_cgroups(root: Path) -> Iterator[float]:
    yield math.inf
    for controller, mount, limit, used in _CGROUPS:
        found = re.search(rf"^\d+:{controller}:/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE)
        for group in (Path(found[1]), *Path(found[1]).parents) if found else ():
            folder = root / "sys/fs/cgroup" / mount / group
            yield _figure(folder / limit, "") - _figure(folder / "memory.stat", used, 0)


def _figure(path: Path, label: str, otherwise: float = math.inf) -> float:
    found = re.search(rf"^{label} *(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else otherwise


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _stored_bytes(step: Step) -> int:
    return size_of(step) * (step.dtype.itemsize if step.dtype is not None else 4)


def _shape_in_bank(case: Case, bank: Bank) -> Shape:
    """Gives the case's shape, with the sizes that it leaves open taken from its matrix and rounded up."""
    names, usual = case.shape.left_to_the_bank, case.shape.complete()
    if usual == case.shape or not names:
        return case.shape
    sides = bank.sides(Draw(case.entry, case.seed), *(getattr(case.shape, name) for name in names))
    # A multiple of the usual size is one at which the formula is defined.
    steps = [getattr(usual, name) for name in names]
    return usual.model_copy(
        update={name: -(-side // step) * step for name, side, step in zip(names, sides, steps, strict=True)}
    )

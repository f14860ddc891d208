"""Refusing a case that this machine cannot hold, before the system ends a process over it."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.environment import EMULATED
from kernelproof._text import size_in_words
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.operations._memory import parts
from kernelproof.operations._operation import Shape

from .cases import is_lean

_ALWAYS_FITS = 64 << 20
_MARGIN = 1.25  # for what one case leaves behind while the next is built
_BESIDE_A_GPU = 10  # bytes for each element that a kernel's process then holds: operands and results
# For cgroup v2 and v1: the controller, where it is mounted, its limit, and the use that cannot be reclaimed.
_CGROUPS = (("", "", "memory.max", "anon"), ("memory", "memory", "memory.limit_in_bytes", "total_rss"))


class DoesNotFit(InputError):
    """A case needs more memory than is free."""


def check_fits(contract: Contract, case: Case, bank: Bank | None = None, devices: Sequence[str] = ()) -> None:
    """`devices` has that of each kernel. With no bank and no kernel, this is the least that is needed."""
    need = needed(contract, case, bank, devices)
    if need > _ALWAYS_FITS and need > (free := available()):
        raise DoesNotFit(
            f"contract {contract.name}: the case {case.id} needs about {size_in_words(need)} of memory, "
            f"and this machine has {size_in_words(free)} free; use a smaller shape"
        )


def needed(contract: Contract, case: Case, bank: Bank | None, devices: Sequence[str]) -> int:
    shape = _from_bank(case, bank) if bank and case.kind == "bank" else case.shape
    found = parts(shape, is_lean(contract, case.shape))
    on_cpu = sum(part.elements * part.kernel for part in found)
    on_gpu = min(on_cpu, shape.elements() * _BESIDE_A_GPU)
    kernels = sum(on_cpu if device in ("cpu", *EMULATED) else on_gpu for device in devices)
    return int(_MARGIN * (sum(part.elements * part.runner for part in found) + kernels))


def available(root: Path = Path("/")) -> float:
    """What the system can give without swapping, within the limits of a container or a job scheduler."""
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


def _from_bank(case: Case, bank: Bank) -> Shape:
    """With the sides that the shape leaves to the bank's matrix."""
    n, k = getattr(case.shape, "n", 1), getattr(case.shape, "k", 1)
    if n and k:
        return case.shape
    n, k = bank.sides(Draw(case.entry, case.seed), n, k)
    return case.shape.model_copy(update={"n": n, "k": k})

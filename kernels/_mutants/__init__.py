"""The catalogue: for each operation, faulty kernels that must fail and sound ones that must pass.

The `formula` modules derive kernels from any formula. In the others, a kernel is most often a record of
steps that are sound by default, of which an entry replaces one or two.
"""

from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

from kernelproof.kernels._mutants import state
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Mutant


def catalogue(
    request: CatalogueRequest, device: str, derived: Iterable[Mutant], tape: Any, faults: str | None
) -> list[Mutant]:
    """Gives the `derived` kernels, those of the function that `faults` names, and the faults of state."""
    plain, *others = derived
    named = resolve_name(f"{__name__}.{faults}")(request, device) if faults else ()
    wrappers = state.faults(state.Sound(plain.kernel, tape.in_place), request, device, len(tape.outputs) > 1)
    return [plain, *others, *named, *wrappers]

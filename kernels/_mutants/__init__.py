"""The catalogue: for each operation, faulty kernels that must fail and sound ones that must pass.

A kernel here is a record of steps, each sound by default, and a variant replaces a step or two.
"""

from collections.abc import Iterable
from pkgutil import resolve_name

from kernelproof.kernels._mutants import activations, fused, quantizers, state, w8a8
from kernelproof.kernels._mutants.variant import Variant
from kernelproof.kernels._registry import Request

_FAMILIES = {
    "prepack_row": quantizers.prepacks,
    "prepack_group64": quantizers.prepacks,
    "gemm_row": fused.gemms,
    "gemm_group64": fused.gemms,
    "kda_input": fused.gemms,
    "latent_tail_bf16": fused.tails,
    "latent_tail_fp8": fused.tails,
    "mla_gate": fused.gates,
    "gemm_w8a8": w8a8.gemms,
    "gemm_w8a8_block": w8a8.gemms,
    "quantize_token": activations.quantizers,
    "quantize_group128": activations.quantizers,
    "quantize_tensor": activations.quantizers,
}


def catalogue(
    request: Request,
    device: str,
    derived: Iterable[Variant] = (),
    outputs: int = 1,
    faults: str | None = None,
    in_place: tuple[int, ...] = (),
) -> list[Variant]:
    """`derived` follow from the operation's formula, if it has one. A plain kernel is first."""
    family = _FAMILIES.get(request.operation, lambda request, device: iter(()))
    family = resolve_name(f"{__name__}.{faults}") if faults else family
    plain, *others = [*derived, *family(request, device)]
    several = outputs > 1 or request.operation.startswith("prepack")
    return [plain, *others, *state.faults(state.Sound(plain.kernel, in_place), request, device, several)]

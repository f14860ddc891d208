"""W8A8 GEMMs and the dynamic quantizers of their activations, defined as a user's operation is."""

from kernelproof.oracles._products import w8a8
from kernelproof.oracles._quantizers import BLOCK, quantized

from . import _formula as kp
from . import _w8a8_probes as probes
from ._formula import Value
from ._formula.definition import Definition
from ._operation import Operation

_CODES = {"x": kp.activations("m", "k", dtype="fp8"), "weight": kp.weights("n", "k", dtype="fp8")}
_TOKENS = {"x": kp.activations("m", "k")}
_VARIANTS = ["reciprocal", "floored"]  # both divide approximately


@kp.operation(_CODES | {"x_scale": kp.scales("x", (1, None)), "weight_scale": kp.scales("weight", (1, None))})
def gemm_w8a8(x: Value, weight: Value, x_scale: Value, weight_scale: Value) -> Value:
    return w8a8(x, weight, x_scale, weight_scale)


@kp.operation(
    _CODES | {"x_scale": kp.scales("x", (1, BLOCK)), "weight_scale": kp.scales("weight", (BLOCK, BLOCK))},
    multiple_of={"k": BLOCK},
)
def gemm_w8a8_block(x: Value, weight: Value, x_scale: Value, weight_scale: Value) -> Value:
    return w8a8(x, weight, x_scale, weight_scale)


@kp.operation(_TOKENS, variants=_VARIANTS)
def quantize_token(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
    return quantized(x, None, largest, variant)


@kp.operation(_TOKENS, variants=_VARIANTS, multiple_of={"k": BLOCK})
def quantize_group128(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
    return quantized(x, BLOCK, largest, variant)


@kp.operation(_TOKENS, variants=_VARIANTS)
def quantize_tensor(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
    return quantized(x, 0, largest, variant)


for _product in (gemm_w8a8, gemm_w8a8_block):
    _product.probe(probes.large_partial_sums, everywhere=True)
    _product.probe(probes.one_hot, everywhere=True)
    _product.probe(probes.two_hot)
    _product.probe(probes.every_activation_code)
    _product.probe(probes.far_apart_scales)

for _quantizer, _length in ((quantize_token, None), (quantize_group128, BLOCK), (quantize_tensor, 0)):
    _runs = probes.Quantizer(_length)
    _quantizer.probe(_runs.amax_positions, everywhere=True)
    for _probe in (_runs.ties, _runs.near_ties, _runs.range, probes.amax_first, probes.all_zeros):
        _quantizer.probe(_probe)


def _operation(definition: Definition, module: str) -> Operation:
    """The probes that are added here cover each operand's range already."""
    derived = definition._operation
    kept = [probe for probe in derived.probes if not probe.name.startswith("range-")]
    return definition._built_in(kept, faults=f"{module}:{derived.name}", swept=derived.swept, drafts=True)


OPERATIONS = (
    *(_operation(each, "w8a8") for each in (gemm_w8a8, gemm_w8a8_block)),
    *(_operation(each, "quantizers") for each in (quantize_token, quantize_group128, quantize_tensor)),
)

"""W8A8 GEMMs and the dynamic quantizers of their activations, defined as a user's operation is."""

from kernelproof.oracles._products import w8a8
from kernelproof.oracles._quantizers import BLOCK, quantized

from . import _formula as kp
from . import _w8a8_probes as probes
from ._formula import Value
from ._formula.definition import Definition
from ._operation import Operation


def _product(name: str, side: int | None) -> Operation:
    operands = {
        "x": kp.activations("m", "k", dtype="fp8"),
        "weight": kp.weights("n", "k", dtype="fp8"),
        "x_scale": kp.scales("x", (1, side)),
        "weight_scale": kp.scales("weight", (side or 1, side)),
    }
    product = kp.operation(operands, multiple_of={"k": side or 1})(w8a8)
    product.probe(probes.large_partial_sums, everywhere=True)
    product.probe(probes.one_hot, everywhere=True)
    product.probe(probes.two_hot)
    product.probe(probes.every_activation_code)
    product.probe(probes.far_apart_scales)
    return _built_in(product, name, "gemms")


def _quantizer(name: str, run: int | None) -> Operation:
    @kp.operation(
        {"x": kp.activations("m", "k")}, multiple_of={"k": run or 1}, variants=["reciprocal", "floored"]
    )
    def quantize(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
        return quantized(x, run, largest, variant)

    quantize.probe(probes.in_runs("amax-positions", run), everywhere=True)
    for kind in ("ties", "near-ties", "range"):
        quantize.probe(probes.in_runs(kind, run))
    quantize.probe(probes.amax_first)
    quantize.probe(probes.all_zeros)
    return _built_in(quantize, name, "quantizers")


def _built_in(definition: Definition, name: str, faults: str) -> Operation:
    """Gives the operation without its derived probes of range, which the added ones cover already."""
    derived = definition._operation
    kept = [probe for probe in derived.probes if not probe.name.startswith("range-")]
    return definition._built_in(kept, name=name, faults=f"{faults}:{name}", swept=derived.swept, drafts=True)


OPERATIONS = (
    _product("gemm_w8a8", None),
    _product("gemm_w8a8_block", BLOCK),
    _quantizer("quantize_token", None),
    _quantizer("quantize_group128", BLOCK),
    _quantizer("quantize_tensor", 0),
)

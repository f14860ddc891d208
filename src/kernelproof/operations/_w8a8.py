"""W8A8 GEMMs and the dynamic quantizers of their activations, defined as a user's operation is."""

from . import _formula as kp
from ._formula import Value

BLOCK = 128
_CODES = {"x": kp.activations("m", "k", dtype="fp8"), "weight": kp.weights("n", "k", dtype="fp8")}
_TOKENS = {"x": kp.activations("m", "k")}


@kp.operation(_CODES | {"x_scale": kp.scales("x", (1, None)), "weight_scale": kp.scales("weight", (1, None))})
def gemm_w8a8(x: Value, weight: Value, x_scale: Value, weight_scale: Value) -> Value:
    return kp.bf16(kp.dot(kp.dequantize(x, x_scale), kp.dequantize(weight, weight_scale)))


@kp.operation(
    _CODES | {"x_scale": kp.scales("x", (1, BLOCK)), "weight_scale": kp.scales("weight", (BLOCK, BLOCK))},
    multiple_of={"k": BLOCK},
)
def gemm_w8a8_block(x: Value, weight: Value, x_scale: Value, weight_scale: Value) -> Value:
    return kp.bf16(kp.dot(kp.dequantize(x, x_scale), kp.dequantize(weight, weight_scale)))


def _quantize(x: Value, groups: Value, largest: float, variant: str | None) -> tuple[Value, Value]:
    amax = kp.max(abs(groups))
    scale = kp.f32(kp.where(amax > 0, amax / largest, 1))
    quotient = groups / scale[..., None] if variant == "reciprocal" else kp.divide(groups, scale[..., None])
    return kp.fp8(quotient, largest).reshape(*x.shape), scale


@kp.operation(_TOKENS, variants=["reciprocal"])
def quantize_token(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
    return _quantize(x, x, largest, variant)


@kp.operation(_TOKENS, variants=["reciprocal"], multiple_of={"k": BLOCK})
def quantize_group128(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
    return _quantize(x, x.reshape(x.shape[0], -1, BLOCK), largest, variant)


@kp.operation(_TOKENS, variants=["reciprocal"])
def quantize_tensor(x: Value, *, largest: float, variant: str | None) -> tuple[Value, Value]:
    return _quantize(x, x.reshape(1, -1), largest, variant)


OPERATIONS = tuple(
    each._operation
    for each in (gemm_w8a8, gemm_w8a8_block, quantize_token, quantize_group128, quantize_tensor)
)

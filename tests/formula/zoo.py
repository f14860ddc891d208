"""Operations that users might write, each with sound kernels in torch's own words."""

import math

import torch
from torch.nn import functional

from kernelproof import formula as kp

TOKENS = kp.activations("m", "k")
ROWS = [{"m": 37, "k": 384}, {"m": 2, "k": 2050}]
PRODUCTS = [{"m": 19, "n": 131, "k": 203}]


@kp.operation(
    {"x": TOKENS, "residual": TOKENS, "weight": kp.weights("k"), "epsilon": kp.number(1e-6, 1e-5)},
    shapes=ROWS,
    sweep=False,
)
def add_norm_quant(x, residual, weight, epsilon, *, largest):
    total = kp.bf16(x + residual)
    h = kp.bf16(total * weight * kp.rsqrt(kp.sum(total * total) / x.shape[1] + epsilon)[:, None])
    amax = kp.max(kp.abs(h))
    scale = kp.f32(kp.where(amax > 0, amax / largest, 1))
    return kp.fp8(kp.divide(h, scale[:, None])), scale, total


@add_norm_quant.sound
def add_norm_quant_kernel(x, residual, weight, epsilon):
    total = x + residual
    h = functional.rms_norm(total.float(), weight.shape, weight.float(), epsilon).bfloat16().float()
    amax = h.abs().amax(1)
    scale = torch.where(amax > 0, amax * (1 / 448), 1)
    return (h / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale, total


@kp.operation({"x": TOKENS, "weight": kp.weights("n", "k"), "bias": kp.activations("n")}, shapes=PRODUCTS)
def linear_bias(x, weight, bias):
    return kp.bf16(kp.dot(x, weight) + bias)


@linear_bias.sound
def bias_first(x, weight, bias):
    total = bias.float().expand(len(x), -1)
    for a, b in zip(x.float().T, weight.float().T, strict=True):
        total = total + a[:, None] * b
    return total.bfloat16()


@kp.operation(
    {"x": kp.activations("m", "k", dtype="f16")}, multiple_of={"k": 2}, shapes=ROWS, sweep={"m": 64, "k": 256}
)
def gelu_mul(x):
    gate, up = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
    return kp.f16(gate * 0.5 * (1 + kp.erf(gate * math.sqrt(0.5))) * up)


@gelu_mul.sound
def gelu_mul_kernel(x):
    gate, up = x.float().chunk(2, 1)
    return (functional.gelu(gate) * up).half()


@kp.operation(
    {
        "q": kp.activations("h", "t", "d"),
        "k": kp.activations("h", "s", "d"),
        "v": kp.activations("h", "s", "d"),
    },
    shapes=[{"h": 2, "t": 9, "s": 70, "d": 40}],
)
def attention(q, k, v):
    logits = kp.dot(q, k) * q.shape[-1] ** -0.5
    weights = kp.exp(logits - kp.max(logits)[..., None])
    return kp.bf16(kp.dot(weights, v.transpose(1, 2)) / kp.sum(weights)[..., None])


@attention.sound
def attention_kernel(q, k, v):
    return functional.scaled_dot_product_attention(q.float()[None], k.float()[None], v.float()[None])[
        0
    ].bfloat16()


@kp.operation(
    {
        "x": kp.activations("m", 2, "d"),
        "cos": kp.activations("m", "d", dtype="f32"),
        "sin": kp.activations("m", "d", dtype="f32"),
    },
    shapes=[{"m": 67, "d": 64}],
)
def rotate(x, cos, sin):
    return kp.bf16(kp.concatenate([x[:, 0] * cos - x[:, 1] * sin, x[:, 1] * cos + x[:, 0] * sin]))


@rotate.sound
def rotate_kernel(x, cos, sin):
    turned = torch.complex(*x.float().unbind(1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], 1).bfloat16()


@kp.operation({"x": TOKENS, "weight": kp.weights("k")}, shapes=ROWS, sweep=False)
def layer_norm(x, weight):
    centred = x - (kp.sum(x) / x.shape[1])[:, None]
    return kp.bf16(centred / kp.sqrt(kp.sum(centred * centred) / x.shape[1] + 1e-5)[:, None] * weight)


@layer_norm.sound
def layer_norm_kernel(x, weight):
    return functional.layer_norm(x.float(), weight.shape, weight.float(), eps=1e-5).bfloat16()


@kp.operation({"x": TOKENS}, shapes=ROWS, harmless=["`30 * kp.tanh(x / 30)` is rounded to bf16"])
def soft_cap(x):
    return kp.bf16(kp.minimum(30 * kp.tanh(x / 30), 20))


@kp.operation(
    {"x": TOKENS, "weight": kp.weights("n", "k", dtype="fp8"), "scale": kp.scales("weight", (32, 48))},
    shapes=PRODUCTS,
    quantization={"max_weight_rrmse": 0.03},
)
def ragged_blocks(x, weight, scale):
    return kp.bf16(kp.dot(x, kp.dequantize(weight, scale)))


@ragged_blocks.sound
def scales_partial_sums(x, weight, scale):
    parts = zip(x.float().split(48, 1), weight.float().split(48, 1), scale.T, strict=True)
    return sum((a @ b.T) * s.repeat_interleave(32)[: len(b)] for a, b, s in parts).bfloat16()


@kp.operation({"x": TOKENS}, shapes=ROWS)
def softmax(x):
    weights = kp.exp(x - kp.max(x)[:, None])
    return kp.bf16(weights / kp.sum(weights)[:, None])


@softmax.sound
def softmax_kernel(x):
    return x.float().softmax(1).bfloat16()


def _softmax_less(x, maximum):
    weights = (x.float() - maximum.float()).exp()
    return (weights / weights.sum(1, keepdim=True)).bfloat16()


softmax.mutant(lambda x: _softmax_less(x, x.amax(1, keepdim=True).clamp(min=0)))
softmax.mutant(lambda x: _softmax_less(x, x[:, :1024].amax(1, keepdim=True)))


@kp.operation({"x": TOKENS, "y": TOKENS, "scale": kp.number(0.1, 3)}, shapes=ROWS)
def scaled_difference(x, y, scale):
    return kp.bf16((x - y) * scale)


@scaled_difference.sound
def multiplied_out(x, y, scale):
    return (x.float() * scale - y.float() * scale).bfloat16()

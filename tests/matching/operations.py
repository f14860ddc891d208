"""Operations whose bodies are plain torch."""

import torch

from kernelproof import formula as kp

TOKENS = kp.activations("m", "k")


@kp.operation(
    {"x": TOKENS, "residual": TOKENS, "weight": kp.weights("k"), "epsilon": kp.number(1e-6, 1e-2)},
    in_place=["residual"],
    shapes=[{"m": 5, "k": 72}],
    sweep=False,
)
def add_and_norm(x, residual, weight, epsilon):
    residual += x
    h = residual.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + epsilon) * weight).to(x.dtype)


def fused(x, residual, weight, epsilon):
    h = x.float() + residual
    residual.copy_(h)
    return (h / (h.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight).to(x.dtype)


def without_epsilon(x, residual, weight, epsilon):
    return fused(x, residual, weight, 1e-30)


@kp.operation({"x": TOKENS, "w": kp.weights("n", "k")}, shapes=[{"m": 16, "n": 64, "k": 48}], sweep=False)
def router(x, w):
    weights, experts = (x @ w.T).float().softmax(-1).topk(4)
    return weights, experts.int()


def precise_router(x, w):
    weights, experts = (x.float() @ w.float().T).softmax(-1).topk(4)
    return weights, experts.int()


@kp.operation({"x": TOKENS, "keep": kp.mask("m", "k")}, shapes=[{"m": 5, "k": 37}], sweep=False)
def masked_softmax(x, keep):
    return x.float().masked_fill(~keep, -torch.inf).softmax(-1).to(x.dtype)


def with_a_finite_mask(x, keep):
    return x.float().masked_fill(~keep, -1e4).softmax(-1).to(x.dtype)


@kp.operation(
    {
        "x": TOKENS,
        "sums": kp.activations("s", "k", dtype="f32"),
        "slots": kp.indices("m", below="s", skip=True, dtype="int64"),
        "keep": kp.mask("m", "k"),
    },
    in_place=["sums"],
    shapes=[{"m": 9, "k": 19, "s": 11}],
    sweep=False,
)
def add_rows(x, sums, slots, keep):
    real = slots >= 0
    sums.index_add_(0, slots[real], torch.where(keep, x.float(), 1)[real])


def skipping_empty_rows(x, sums, slots, keep):
    real = (slots >= 0) & keep.any(-1)
    sums.index_add_(0, slots[real], torch.where(keep, x.float(), 1)[real])

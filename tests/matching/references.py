"""References as people write them, each with an example, sound kernels and faulty ones."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


@dataclass
class Pair:
    reference: object
    example: object  # gives the arguments
    kernel: object  # takes the name of a fault first
    faults: list = field(default_factory=list)


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def truncated(x):
    return (x.float().contiguous().view(torch.int32) & -65536).view(torch.float32).to(BF16)


def llama_norm(x, weight, eps):
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    return weight * h.to(x.dtype)


def norm_kernel(fault, x, weight, eps):
    h = x.float()
    squares = {"tail": h[:, :-1] ** 2, "squares in fp16": (h.half() ** 2).float()}.get(fault, h * h)
    variance = squares.flip(-1).sum(-1, keepdim=True) * (1 / x.shape[-1])
    variance = variance.bfloat16().float() if fault == "variance in bf16" else variance
    root = {"no epsilon": variance.sqrt(), "epsilon outside": variance.sqrt() + eps}
    root["fixed epsilon"] = (variance + 1e-5).sqrt()
    y = h * (weight.float() / root.get(fault, (variance + eps).sqrt()))
    if fault == "changes its input":
        x[-1, -1] = 0
    return truncated(y) if fault == "truncates" else y.to(x.dtype)


def add_and_norm(x, residual, weight):
    residual += x
    return F.rms_norm(residual, weight.shape, weight, 1e-6)


def add_and_norm_kernel(fault, x, residual, weight):
    h = x.float() + residual.float()
    if fault != "no write":
        residual.copy_(truncated(h) if fault == "write truncates" else h)
    return (h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def layer_norm_kernel(fault, x, weight, bias):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    variance = {
        "unbiased": h.var(-1, keepdim=True),
        "one pass": (h * h).mean(-1, keepdim=True) - mean * mean,
        "mean in bf16": (h - mean.bfloat16()).square().mean(-1, keepdim=True),
    }.get(fault, (h - mean).square().mean(-1, keepdim=True))
    mean = mean.bfloat16() if fault == "mean in bf16" else mean
    return ((h - mean) * (variance + 1e-5).rsqrt() * weight + bias).to(x.dtype)


def rope(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def rope_example():
    angles = (torch.arange(7.0)[:, None] * 100.0 ** -torch.linspace(0, 1, 16)).repeat(1, 2)
    return randn(3, 7, 32), angles.cos().to(BF16), angles.sin().to(BF16)


def rope_kernel(fault, x, cos, sin):
    """Reads one half of each table, as kernels do."""
    (a, b), cos, sin = x.float().chunk(2, -1), cos[:, :16].float(), sin[:, :16].float()
    y = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return (y.half() if fault == "through fp16" else y).to(x.dtype)


def complex_rope(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def complex_rope_kernel(fault, x, angles):
    a, b, angles = x[..., ::2].float(), x[..., 1::2].float(), angles.half().float() if fault else angles
    y = torch.stack([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
    return y.flatten(-2).to(x.dtype)


def geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def geglu_kernel(fault, x):
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=30) if fault == "clamp" else gate
    return (F.gelu(gate, approximate="tanh" if fault == "tanh" else "none") * up).to(x.dtype)


def quantize(x):
    groups = x.float().view(len(x), -1, 32)
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scale).clamp(-448, 448).to(FP8).view(x.shape), scale.squeeze(-1)


def quantize_kernel(fault, x):
    groups = x.float().view(len(x), -1, 32)
    amax = (groups if fault == "no magnitude" else groups.abs()).amax(-1, keepdim=True)
    scale = amax.clamp(min={"high floor": 1e-4, "floor of 1e-9": 1e-9}.get(fault, 1e-10)) * (1 / 448)
    scale = scale.bfloat16().float() if fault == "scale in bf16" else scale
    y = (groups * (1 / scale)).clamp(-448, 448)
    y = {"rounds twice": y.bfloat16(), "flushes": y * (y.abs() >= 2**-6)}.get(fault, y)
    return y.to(FP8).view(x.shape), scale.squeeze(-1)


def quantize_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale[:, 0]


def quantize_rows_kernel(fault, x):
    amax = x.float().abs().amax(-1, keepdim=True)
    scale = (amax / 448).clamp(min=1e-12 if fault == "floor of 1e-12" else 2**-126)
    y = (
        x.float() * (448 / amax).where(amax > 0, 1)
        if fault == "overflows at a tiny amax"
        else x.float() / scale
    )
    y = y * (1 + 2**-23) if fault == "ties go away from zero" else y
    return y.clamp(-448, 448).to(FP8), scale[:, 0]


def quantize_fp4(x, last_threshold=5.0):
    groups = x.float().view(-1, 16)
    bits = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 6).view(torch.int32)
    exponents = (bits >> 23) + (bits & 0x7FFFFF).bool().int()
    y = groups / (exponents << 23).view(torch.float32)
    thresholds = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, last_threshold], device=x.device)
    codes = (torch.bucketize(y.abs() * 1.1, thresholds) + 8 * (y < 0)).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, exponents.to(torch.uint8)


def quantize_int8(x):
    scale = x.float().abs().max(dim=-1, keepdim=True).values / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def quantize_int8_kernel(fault, x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    y = x.float() * (1 / scale)
    return {"truncates": y, "ties go up": (y + 0.5).floor()}.get(fault, y.round()).to(torch.int8), scale


def product_kernel(fault, x, w, bias):
    total = torch.zeros(())
    for start in reversed(range(0, x.shape[1] - (fault == "tail"), 16)):
        part = slice(start, min(start + 16, x.shape[1] - (fault == "tail")))
        total = total + x[:, part].float() @ w[:, part].float().T
        total = total.to(F16).float() if fault == "sums in fp16" else total
    return ((total.bfloat16() if fault == "rounds before the bias" else total.double()) + bias).to(x.dtype)


def scaled_product(x, w, x_scale, w_scale):
    return torch.einsum("mk,nk->mn", x.float() * x_scale[:, None], w.float() * w_scale[:, None]).to(BF16)


def scaled_product_example():
    codes = [(torch.randn(rows, 160) * 50).to(FP8) for rows in (5, 24)]
    return *codes, torch.rand(5) / 50, torch.rand(24) / 50


def scaled_product_kernel(fault, x, w, x_scale, w_scale):
    w = w.float() * (w.float().abs() >= 2**-6) if fault == "flushes" else w.float()
    scale = x_scale[:, None] * (w_scale.bfloat16() if fault == "scale in bf16" else w_scale)
    total = x.float() @ w.T
    return ((total.bfloat16() if fault == "rounds before the scales" else total) * scale).to(BF16)


def mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def mlp_kernel(fault, x, gate, up, down):
    x, gate, up, down = (each.float() for each in (x, gate, up, down))
    hidden = (F.silu(x @ gate.T) * (x @ up.T)).bfloat16().float()
    hidden[:, -1] *= not fault
    return (hidden @ down.T).to(BF16)


def flash(fault, q, k, v, visible):
    """Online softmax over tiles of 8 keys, with 16-bit weights."""
    top, total, y = torch.full((*q.shape[:-1], 1), 0.0 if fault == "maximum from zero" else -3e38), 0, 0
    for start in range(0, k.shape[-2], 8):
        part = slice(start, start + 8)
        logits = q.float() @ k[..., part, :].float().mT * (q.shape[-1] ** -0.5 / math.log(2))
        logits = logits.to(q.dtype).float() if fault == "logits in 16 bits" else logits
        logits = logits.masked_fill(~visible[:, part], -1e4 if fault == "finite mask" else -math.inf)
        new = torch.zeros_like(top) if fault == "no maximum" else top.maximum(logits.amax(-1, keepdim=True))
        p, shrink, top = (logits - new).exp2(), (top - new).exp2(), new
        total = total * shrink + p.sum(-1, keepdim=True)
        p = p.to(FP8 if fault == "weights in fp8" else q.dtype)
        y = y * shrink + p.float() @ v[..., part, :].float()
        y = y.to(q.dtype).float() if fault == "sums in 16 bits" else y
    return (y / total).to(q.dtype)


def causal(queries, keys, fault=None):
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    visible[-1, 0] = fault != "misses a key"
    return visible


def attention_kernel(fault, q, k, v):
    return flash(fault, q, k, v, causal(q.shape[-2], k.shape[-2], fault))


def written_out_attention(q, k, v):
    logits = torch.einsum("bhqd,bhkd->bhqk", q.float(), k.float()) / math.sqrt(q.shape[-1])
    logits = logits + torch.full(logits.shape[-2:], -1e9).triu(1)
    weights = torch.exp(logits - logits.max(-1, keepdim=True)[0])
    return (weights / weights.sum(-1, keepdim=True) @ v.float()).to(q.dtype)


def paged(q, k_cache, v_cache, table, lengths):
    outputs = []
    for i, length in enumerate(lengths.tolist()):
        query = q[i]
        query *= q.shape[-1] ** -0.5
        k, v = (each[table[i].cpu().numpy()].flatten(0, 1)[:length] for each in (k_cache, v_cache))
        k, v = (each.repeat_interleave(2, dim=1) for each in (k, v))
        weights = torch.einsum("hd,khd->hk", query, k).float().softmax(-1).to(v.dtype)
        outputs.append(torch.einsum("hk,khd->hd", weights, v))
    return torch.stack(outputs)


def paged_example():
    table = torch.randperm(12, dtype=torch.int32).view(2, 6)
    return randn(2, 4, 32), randn(12, 8, 2, 32), randn(12, 8, 2, 32), table, torch.tensor([45, 3])


def paged_kernel(fault, q, k_cache, v_cache, table, lengths):
    k, v = (each[table].flatten(1, 2).repeat_interleave(2, 2).transpose(1, 2) for each in (k_cache, v_cache))
    lengths = lengths + (lengths > 8) * (fault == "one key too many")
    visible = torch.arange(48) < lengths[:, None]
    return torch.stack([flash(fault, q[i, :, None], k[i], v[i], visible[i, None])[:, 0] for i in range(2)])


def write_cache(cache, new, slots, scale):
    for token, slot in enumerate(slots):
        if slot >= 0:
            cache[slot // 4, slot % 4] = (new[token].float() / scale).clamp(-448, 448).to(cache.dtype)


def write_cache_example():
    return randn(5, 4, 16, dtype=FP8), randn(4, 16), torch.tensor([7, -1, 0, 13]), torch.tensor(0.03)


def write_cache_kernel(fault, cache, new, slots, scale):
    real = (slots >= 0) | (fault == "writes the padding")
    limit = 240 if fault == "saturates early" else 448
    codes = (new.float() * (1 / scale)).clamp(-limit, limit).to(FP8)
    cache.view(torch.uint8).view(-1, 16)[slots[real]] = codes.view(torch.uint8)[real]


def static_quantize_kernel(fault, x, scale):
    return (x.float() * (1 / scale) * (1 + 2**-23 * bool(fault))).clamp(-448, 448).to(FP8)


def route(logits):
    weights, experts = logits.float().softmax(-1).topk(3, dim=-1)
    return weights / weights.sum(-1, keepdim=True), experts


def route_kernel(fault, logits):
    """Takes the last of equal logits first, where torch takes the first."""
    scores = logits.bfloat16().float() if fault == "logits in bf16" else logits.float()
    order = 15 - scores.flip(-1).sort(descending=True, stable=True).indices
    experts = order[:, :3]
    if fault == "repeats an expert in a tie":
        experts = (scores[:, None] == scores.gather(1, experts)[..., None]).int().argmax(-1)
    return logits.float().gather(1, experts).softmax(-1), experts.int()


def experts(x, w, logits):
    weights, chosen = logits.softmax(-1).topk(2)
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w)):
        mask = chosen == expert
        if mask.sum():
            tokens, turns = torch.where(mask)
            y.index_add_(0, tokens, (x[tokens] @ w[expert].T) * weights[tokens, turns, None])
    return y.to(x.dtype)


def experts_kernel(fault, x, w, logits):
    chosen = 3 - logits.flip(-1).sort(descending=True, stable=True).indices[:, :2]
    weights = logits.softmax(-1).gather(1, chosen)
    weights = weights.bfloat16().float() if fault else weights
    return torch.einsum("tk,tenk,te->tn", x.float(), w[chosen].float(), weights).to(x.dtype)


def _attention_example(dtype=BF16):
    return [randn(1, 2, 27, 32, dtype=dtype) for _ in range(3)]


_ATTENTION_FAULTS = ["logits in 16 bits", "no maximum", "weights in fp8", "misses a key", "sums in 16 bits"]
_NORM_FAULTS = ["tail", "squares in fp16", "variance in bf16", "truncates", "changes its input"]
PAIRS = {
    "norm": Pair(
        llama_norm,
        lambda: (randn(6, 200), torch.ones(200, dtype=BF16), 1e-5),
        norm_kernel,
        [*_NORM_FAULTS, "no epsilon", "epsilon outside", "fixed epsilon"],
    ),
    "add and norm": Pair(
        add_and_norm,
        lambda: (randn(6, 72), randn(6, 72), randn(72)),
        add_and_norm_kernel,
        ["no write", "write truncates"],
    ),
    "layer norm": Pair(
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda: (randn(6, 300), randn(300), randn(300)),
        layer_norm_kernel,
        ["unbiased", "mean in bf16", "one pass"],
    ),
    "rope": Pair(rope, rope_example, rope_kernel, ["through fp16"]),
    "complex rope": Pair(
        complex_rope, lambda: (randn(7, 32), torch.rand(7, 16) * 5), complex_rope_kernel, ["angles in fp16"]
    ),
    "geglu": Pair(geglu, lambda: (randn(5, 128),), geglu_kernel, ["tanh", "clamp"]),
    "fp8 quantizer": Pair(
        quantize,
        lambda: (torch.rand(6, 128).to(BF16),),
        quantize_kernel,
        ["no magnitude", "high floor", "floor of 1e-9", "scale in bf16", "rounds twice", "flushes"],
    ),
    "row quantizer": Pair(
        quantize_rows,
        lambda: (randn(6, 128),),
        quantize_rows_kernel,
        ["floor of 1e-12", "overflows at a tiny amax", "ties go away from zero"],
    ),
    "fp4 quantizer": Pair(
        quantize_fp4,
        lambda: (randn(6, 128),),
        lambda fault, x: quantize_fp4(x, 5.1 if fault else 5.0),
        ["wrong threshold"],
    ),
    "int8 quantizer": Pair(
        quantize_int8, lambda: (randn(6, 80),), quantize_int8_kernel, ["truncates", "ties go up"]
    ),
    "linear": Pair(
        F.linear,
        lambda: (randn(5, 200), randn(24, 200), randn(24)),
        product_kernel,
        ["tail", "sums in fp16", "rounds before the bias"],
    ),
    "scaled product": Pair(
        scaled_product,
        scaled_product_example,
        scaled_product_kernel,
        ["flushes", "scale in bf16", "rounds before the scales"],
    ),
    "mlp": Pair(
        mlp,
        lambda: (randn(4, 64), randn(256, 64) / 8, randn(256, 64) / 8, randn(16, 256) / 16),
        mlp_kernel,
        ["tail"],
    ),
    "sdpa": Pair(
        partial(F.scaled_dot_product_attention, is_causal=True),
        _attention_example,
        attention_kernel,
        _ATTENTION_FAULTS,
    ),
    "written out attention": Pair(
        written_out_attention, partial(_attention_example, F16), attention_kernel, _ATTENTION_FAULTS
    ),
    "paged attention": Pair(
        paged,
        paged_example,
        paged_kernel,
        ["one key too many", "no maximum", "maximum from zero", "finite mask"],
    ),
    "cache write": Pair(
        write_cache, write_cache_example, write_cache_kernel, ["writes the padding", "saturates early"]
    ),
    "static quantizer": Pair(
        lambda x, scale: (x.float() / scale).clamp(-448, 448).to(FP8),
        lambda: (randn(6, 64), 0.0123),
        static_quantize_kernel,
        ["ties go away from zero"],
    ),
    "routing": Pair(
        route, lambda: (torch.randn(9, 16),), route_kernel, ["logits in bf16", "repeats an expert in a tie"]
    ),
    "experts": Pair(
        experts,
        lambda: (randn(9, 32), randn(4, 32, 32), torch.randn(9, 4)),
        experts_kernel,
        ["weights in bf16"],
    ),
}

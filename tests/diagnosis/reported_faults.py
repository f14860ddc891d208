"""Faults from public bug reports, each written anew as a torch kernel. A docstring says what is wrong."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from kernelproof._matching.assertion import match
from kernelproof._running.options import Options
from kernelproof.kernels import _torch as sound
from support.running import run_here, small_contract

FP8 = torch.float8_e4m3fn
FAULTS = {}
_SHAPES = {
    "gemm_row": "{ m = 19, n = 70, k = 203 }, { m = 40, n = 131, k = 64 }",
    "gemm_group64": "{ m = 3, n = 70, k = 256 }, { m = 19, n = 33, k = 384 }",
    "gemm_w8a8": "{ m = 19, n = 70, k = 203 }, { m = 40, n = 33, k = 64 }",
    "gemm_w8a8_block": "{ m = 5, n = 131, k = 384 }, { m = 19, n = 40, k = 256 }",
    "quantize_token": "{ m = 33, k = 203 }, { m = 4, k = 640 }",
    "quantize_group128": "{ m = 33, k = 256 }, { m = 4, k = 640 }",
}


@dataclass
class Fault:
    report: str
    kernel: object
    against: object  # a built-in contract's name, or a reference
    example: object = None

    def result(self, folder):
        if isinstance(self.against, str):
            contract = small_contract(folder, self.against, shapes=_SHAPES.get(self.against))
            return run_here(contract, self.kernel)
        torch.manual_seed(0)
        return match(self.kernel, self.against, self.example(), {}, False, Options())[0]


def fault(report, against, example=None):
    def register(kernel):
        FAULTS[kernel.__name__] = Fault(report, kernel, against, example)
        return kernel

    return register


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


@fault("pytorch/pytorch#159940", "gemm_w8a8")
def one_scale_for_all(x, weight, x_scale, weight_scale):
    """Row-wise weight scales are taken for one scale of the tensor."""
    return sound.gemm_w8a8(x, weight, x_scale, weight_scale[:1].expand(len(weight)).contiguous())


@fault("ModelTC/LightX2V#896", "gemm_w8a8")
def scale_of_the_tile(x, weight, x_scale, weight_scale):
    """Each row takes the scale of its tile's first row."""
    return sound.gemm_w8a8(x, weight, x_scale[torch.arange(len(x)) // 16 * 16], weight_scale)


@fault("pytorch/pytorch#188841", "gemm_row")
def dead_columns(x, weight, scale):
    """Every fourth column is zero."""
    y = sound.gemm_row(x, weight, scale)
    y[:, 3::4] = 0
    return y


@fault("pytorch/pytorch#193802", "gemm_w8a8_block")
def column_major_scales(x, weight, x_scale, weight_scale):
    """The activations' scales are read as column-major."""
    return sound.gemm_w8a8_block(x, weight, x_scale.reshape(x_scale.shape[::-1]).T.contiguous(), weight_scale)


@fault("sgl-project/sglang#39626", "gemm_group64")
def tile_of_two_groups(x, weight, scale):
    """A tile of K spans two groups, and takes the first one's scale."""
    return sound.gemm_group64(x, weight, scale[:, torch.arange(scale.shape[1]) // 2 * 2])


@fault("meta-pytorch/applied-ai#25", "gemm_row")
def tiles_never_launched(x, weight, scale):
    """A wrong map from programs to tiles leaves some tiles unwritten."""
    y = sound.gemm_row(x, weight, scale)
    out, down, across = torch.empty_like(y), -(-len(x) // 16), -(-len(weight) // 16)
    for program in range(down * across):
        i, j = program % across * 16, program // down * 16
        out[i : i + 16, j : j + 16] = y[i : i + 16, j : j + 16]
    return out


@fault("huggingface/kernels-community#1153", "gemm_row")
def overhang(x, weight, scale):
    """A store with no mask on N lands in the first columns of the next row."""
    y = sound.gemm_row(x, weight, scale)
    spill = min(-len(weight) % 16, len(weight))
    y[1:, :spill] = y[:-1, :spill].clone()
    return y


def _quantized(groups, amax, largest=448):
    scale = torch.where(amax > 0, (amax / largest).clamp_min(2.0**-126), 1.0)
    return (groups / scale[..., None]).clamp(-largest, largest).to(FP8), scale


@fault("vllm-project/vllm-xpu-kernels#520", "quantize_group128")
def amax_of_one_subgroup(x):
    """The amax covers only the first 64 of a group."""
    groups = x.float().reshape(len(x), -1, 128)
    codes, scale = _quantized(groups, groups[..., :64].abs().amax(-1))
    return codes.reshape(x.shape), scale


@fault("ROCm/aiter#4506", "quantize_group128")
def scales_written_transposed(x):
    """The scales are written column-major and returned as row-major."""
    codes, scale = sound.quantize_group128(x)
    return codes, scale.T.contiguous().view(scale.shape)


@fault("sgl-project/sglang#30900", "quantize_token")
def largest_of_fnuz(x):
    """It takes 224 for the largest code, not 448."""
    return _quantized(x.float(), x.float().abs().amax(-1), 224)


@fault("flashinfer-ai/flashinfer#4979", "kv_read")
def no_kv_scales(*operands):
    """Both scales of the cache are ignored."""
    return sound.kv_read(*operands[:-2], 1.0, 1.0)


@fault("tile-ai/TileOPs#1268", "kv_read")
def past_the_page(q, k_cache, v_cache, block_table, *rest):
    """A tile of two pages reads on into the physically next page."""
    table = block_table.clone()
    table[:, 1::2] = (table[:, :-1:2] + 1) % len(k_cache)
    return sound.kv_read(q, k_cache, v_cache, table, *rest)


def rms_norm(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def norm_example():
    return randn(6, 320), randn(320)


@fault("mosaicml/llm-foundry#372", rms_norm, norm_example)
def divides_by_rsqrt(x, weight):
    """It divides by the reciprocal root."""
    return (x.float() / (x.float().square().mean(-1, True) + 1e-6).rsqrt() * weight).bfloat16()


@fault("ggml-org/llama.cpp#27798", rms_norm, norm_example)
def weight_wraps(x, weight):
    """The weight's index starts anew in each block of 128."""
    return rms_norm(x, weight[torch.arange(len(weight)) % 128])


@fault("intel/llm-scaler#510", rms_norm, norm_example)
def long_rows(x, weight):
    """The sum of squares stops after 256 columns."""
    total = x.float()[:, :256].square().sum(-1, True)
    return (x.float() * (total / x.shape[1] + 1e-6).rsqrt() * weight).bfloat16()


def add_and_norm(x, residual, weight):
    h = x.float() + residual.float()
    centred = h - h.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * weight.float()).to(x.dtype)


@fault("NVIDIA/FasterTransformer#466", add_and_norm, lambda: (randn(6, 96), randn(6, 96), randn(96)))
def mean_of_the_input(x, residual, weight):
    """The mean is that of the input, without the residual."""
    centred = x.float() + residual - x.float().mean(-1, True)
    return (centred * (centred.square().mean(-1, True) + 1e-5).rsqrt() * weight).bfloat16()


def linear(x, weight, bias):
    return F.linear(x.float(), weight.float(), bias.float()).to(x.dtype)


def linear_example():
    return randn(40, 96), randn(48, 96) / 8, randn(48)


@fault("ROCm/tritonBLAS#67", linear, linear_example)
def no_bias_in_shared_tiles(x, weight, bias):
    """The tiles that several programs share get no bias."""
    y = linear(x, weight, bias)
    y[32:, 16:] = linear(x, weight, bias * 0)[32:, 16:]
    return y


@fault("microsoft/onnxruntime#26461", linear, linear_example)
def bias_in_each_split(x, weight, bias):
    """Each of three splits of K adds the bias."""
    parts = zip(x.float().chunk(3, 1), weight.float().chunk(3, 1), strict=True)
    return sum(a @ b.T + bias for a, b in parts).bfloat16()


def attention(q, k, v, v_scale):
    logits = q.float() @ k.float().transpose(-1, -2) * q.shape[-1] ** -0.5
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1)
    weights = logits.masked_fill(hidden, float("-inf")).softmax(-1)
    return (weights @ v.float() * v_scale[:, None, None]).to(q.dtype)


def attention_example():
    return randn(4, 12, 16), randn(4, 12, 16), randn(4, 12, 16), torch.rand(4) + 0.5


@fault("ROCm/aiter#3894", attention, attention_example)
def scale_of_another_head(q, k, v, v_scale):
    """A wrong flat index takes the scale of head h // 2."""
    return attention(q, k, v, v_scale[torch.arange(4) // 2])


@fault("Dao-AILab/flash-attention#2528", attention, attention_example)
def packed_causal_limit(q, k, v, v_scale):
    """The causal limit of a row is its index divided by the group size."""
    at = torch.arange(12)
    logits = (q.float() @ k.float().mT / 4).masked_fill(at > at[:, None] // 2, -torch.inf)
    return (logits.softmax(-1) @ v.float() * v_scale[:, None, None]).bfloat16()


def route(logits, bias):
    scores = logits.sigmoid()
    chosen = (scores + bias).topk(2).indices
    return scores.gather(-1, chosen), chosen


def route_example():
    return torch.randn(24, 16), torch.randn(16) / 4


@fault("MetaX-MACA/vLLM-metax#270", route, route_example)
def biased_weights(logits, bias):
    """The weights include the bias that is only for choosing."""
    return tuple((logits.sigmoid() + bias).topk(2))


@fault("MetaX-MACA/vLLM-metax#270", route, route_example)
def softmax_for_sigmoid(logits, bias):
    """The weights are a softmax, though the experts are chosen rightly."""
    chosen = route(logits, bias)[1]
    return logits.softmax(-1).gather(-1, chosen), chosen


def moe(x, experts, shared, ids, weights):
    out = x.float() @ shared.float().T
    for e in range(len(experts)):
        token, slot = torch.where(ids == e)
        out = out.index_add(0, token, x[token].float() @ experts[e].float().T * weights[token, slot, None])
    return out.to(x.dtype)


def moe_example():
    ids = torch.rand(24, 6).topk(2).indices
    return randn(24, 32), randn(6, 16, 32), randn(16, 32), ids, torch.rand(24, 2)


@fault("sgl-project/sglang#28237", moe, moe_example)
def shared_expert_underweighted(x, experts, shared, ids, weights):
    """The shared expert is divided by the routed scaling factor of 2.5."""
    return moe(x, experts, shared.float() / 2.5, ids, weights)


@fault("vllm-project/vllm-xpu-kernels#66", moe, moe_example)
def first_routing_weight(x, experts, shared, ids, weights):
    """Every expert of a token gets the first one's weight."""
    return moe(x, experts, shared, ids, weights[:, :1].expand(-1, 2))


def rope(x, cos, sin):
    even, odd = x.float()[..., ::2], x.float()[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def rope_example(count=1):
    angle = torch.rand(10, 16) * 6
    return *(randn(10, 32) for _ in range(count)), angle.cos(), angle.sin()


@fault("microsoft/onnxruntime#26390", rope, rope_example)
def table_not_halved(x, cos, sin):
    """The tables are read at the element's index, not at half of it."""
    at = torch.arange(16) * 2 % 16
    return rope(x, cos[:, at], sin[:, at])


@fault("vllm-project/vllm#49290", rope, rope_example)
def neox_pairs(x, cos, sin):
    """It pairs the two halves, where neighbours are to be paired."""
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()


def rope_both(q, k, cos, sin):
    (q0, q1), (k0, k1) = q.float().chunk(2, -1), k.float().chunk(2, -1)
    new_q = torch.cat([q0 * cos - q1 * sin, q0 * sin + q1 * cos], -1)
    new_k = torch.cat([k0 * cos - k1 * sin, k0 * sin + k1 * cos], -1)
    return new_q.to(q.dtype), new_k.to(k.dtype)


@fault("hpcaitech/ColossalAI#6428", rope_both, partial(rope_example, 2))
def cross_wired(q, k, cos, sin):
    """Half of each result is computed from the other tensor."""
    new_q, new_k = rope_both(q, k, cos, sin)
    mixed = torch.cat([new_q[:, :16], new_k[:, 16:]], -1)
    return mixed, mixed.clone()

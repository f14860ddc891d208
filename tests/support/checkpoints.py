"""Small generated checkpoints with real tensor names."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BF16 = ml_dtypes.bfloat16
KIMI_LAYER = "language_model.model.layers.{}.{}.weight"


def _random(shapes):
    rng = np.random.default_rng(5)
    return {
        name: (rng.standard_normal(shape) / 8 + (len(shape) == 1)).astype(BF16)
        for name, shape in shapes.items()
    }


def save_sharded(folder, tensors, config, shards=3):
    folder.mkdir(exist_ok=True)
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def llama(layers=4, hidden=64):
    shapes = {"model.embed_tokens.weight": (512, hidden)}
    parts = {f"self_attn.{each}_proj": (hidden, hidden) for each in "qkvo"}
    parts |= {"mlp.up_proj": (3 * hidden, hidden), "mlp.down_proj": (hidden, 3 * hidden)}
    parts |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    return _random(
        shapes | {f"model.layers.{i}.{name}.weight": s for i in range(layers) for name, s in parts.items()}
    )


def kimi():
    """Layers 0 to 2 are KDA and 3 is MLA; all but the first have a tail. A rank has 16 rows of each."""
    shapes = {"language_model.model.embed_tokens.weight": (64, 128)}
    for layer in range(4):
        parts = {"input_layernorm": (128,), "self_attn.g_proj": (128, 128)}
        if layer < 3:
            parts |= {f"self_attn.{each}_proj": (128, 128) for each in "qkv"}
            parts |= {"self_attn.f_a_proj": (8, 128), "self_attn.b_proj": (16, 128)}
        else:
            mla = {"q_a_proj": (48, 128), "q_a_layernorm": (48,), "q_b_proj": (96, 48)}
            mla |= {"kv_a_proj_with_mqa": (40, 128), "kv_a_layernorm": (32,), "kv_b_proj": (96, 32)}
            parts |= {f"self_attn.{name}": shape for name, shape in mla.items()}
        if layer > 0:
            parts |= {"block_sparse_moe.routed_expert_up_proj": (128, 64)}
            parts |= {"block_sparse_moe.routed_expert_norm": (64,)}
        shapes |= {KIMI_LAYER.format(layer, name): shape for name, shape in parts.items()}
    text = {"rms_norm_eps": 1e-5, "linear_attn_config": {"full_attn_layers": [4]}}
    text |= {"qk_nope_head_dim": 16, "v_head_dim": 8}
    return _random(shapes), {"model_type": "kimi_k3", "text_config": text}


def quantized(tensors, block, suffix="_scale", dtype=ml_dtypes.float8_e4m3fn, scale_dtype=np.float32):
    """The tensors with each projection in FP8, and the values that they then stand for.

    A side of `block` that is None covers the whole matrix.
    """
    stored, meant = dict(tensors), dict(tensors)
    for name in (name for name in tensors if name.endswith("proj.weight")):
        weight = tensors[name].astype(np.float64)
        height, width = (side or whole for side, whole in zip(block, weight.shape, strict=True))
        scales = np.zeros((-(-len(weight) // height), -(-weight.shape[1] // width)), scale_dtype)
        stored[name], meant[name] = np.zeros(weight.shape, dtype), np.zeros(weight.shape, BF16)
        for i, j in np.ndindex(scales.shape):
            tile = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
            scales[i, j] = np.abs(weight[tile]).max() / 128
            stored[name][tile] = weight[tile] / float(scales[i, j])
            mantissa, exponent = np.frexp(stored[name][tile].astype(np.float64) * float(scales[i, j]))
            meant[name][tile] = np.ldexp(np.rint(mantissa * 256), exponent - 8)
        stored[name + suffix] = scales
    return stored, meant


# The ends of the names of the codes and the scales, and of any global scale.
FP4_LAYOUTS = {
    "quark": (".weight", ".weight_scale", None),
    "compressed-mxfp4": (".weight_packed", ".weight_scale", None),
    "compressed-nvfp4": (".weight_packed", ".weight_scale", ".weight_global_scale"),
    "modelopt": (".weight", ".weight_scale", ".weight_scale_2"),
    "gpt-oss": ("_blocks", "_scales", None),
    "gpt-oss-original": ("_weight.blocks", "_weight.scales", None),
}


def in_fp4(module, weight, layout):
    """The tensors that a layout has for a matrix or a stack of them, and the values that they stand for."""
    codes_end, scales_end, global_end = FP4_LAYOUTS[layout]
    blocks = weight.astype(np.float64).reshape(*weight.shape[:-1], -1, 16 if global_end else 32)
    amax, stored = np.abs(blocks).max(axis=-1), {}
    if global_end:
        g, inverse = amax.max(axis=(-2, -1)) / 2688, "global" in global_end
        stored[module + global_end] = kept = np.array(1 / g if inverse else g, np.float32)
        scales = (amax / 6 / g[..., None, None]).astype(ml_dtypes.float8_e4m3fn)
        steps, kept = scales.astype(np.float64), kept.astype(np.float64)[..., None, None, None]
    else:
        scales = (np.floor(np.log2(amax)) - 2 + 127).astype(np.uint8)
        steps, kept, inverse = 2.0 ** (scales - 127.0), 1.0, False
    apply = np.divide if inverse else np.multiply
    codes = (blocks / apply(steps[..., None], kept)).astype(ml_dtypes.float4_e2m1fn)
    mantissa, exponent = np.frexp(apply(codes.astype(np.float64) * steps[..., None], kept))
    packed = codes.view(np.uint8)[..., 0::2] + 16 * codes.view(np.uint8)[..., 1::2]
    stored[module + codes_end] = packed if "blocks" in codes_end else packed.reshape(*weight.shape[:-1], -1)
    stored[module + scales_end] = scales
    return stored, np.ldexp(np.rint(mantissa * 256), exponent - 8).astype(BF16).reshape(weight.shape)


def projections_in_fp4(tensors, layout):
    """The tensors with each projection in FP4, and the values that they then stand for."""
    stored = {name: each for name, each in tensors.items() if not name.endswith("proj.weight")}
    meant = dict(tensors)
    for name in (name for name in tensors if name.endswith("proj.weight")):
        parts, meant[name] = in_fp4(name.removesuffix(".weight"), tensors[name], layout)
        stored |= parts
    return stored, meant

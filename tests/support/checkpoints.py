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
        if layer > 0:
            parts |= {"block_sparse_moe.routed_expert_up_proj": (128, 64)}
            parts |= {"block_sparse_moe.routed_expert_norm": (64,)}
        shapes |= {KIMI_LAYER.format(layer, name): shape for name, shape in parts.items()}
    text = {"rms_norm_eps": 1e-5, "linear_attn_config": {"full_attn_layers": [4]}}
    return _random(shapes), {"model_type": "kimi_k3", "text_config": text}

import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelproof.fixtures._bank import Draw
from kernelproof.fixtures._export import export
from kernelproof.fixtures._files import BankError
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from support.checkpoints import KIMI_LAYER, kimi, save_sharded
from support.running import run_here, small_contract

TENSORS, CONFIG = kimi()


@pytest.fixture
def folder(tmp_path):
    return save_sharded(tmp_path / "kimi", TENSORS, CONFIG)


def tensor(layer, name):
    return TENSORS[KIMI_LAYER.format(layer, name)]


def samples(folder, role, count, n, k):
    found = [open_bank(folder).kimi(role, Draw(entry, 3), n, k) for entry in range(count)]
    assert {sample.provenance.source for sample in found} == {"native"}
    return {tuple(map(int, re.findall(r"\d+", sample.provenance.weights))): sample for sample in found}


def test_kda_takes_each_rank_of_each_kda_layer_once(folder):
    found = samples(folder, "kda", 24, 74, 128)
    assert set(found) == {(layer, rank) for layer in range(3) for rank in range(8)}
    for (layer, rank), sample in found.items():
        parts = [tensor(layer, f"self_attn.{each}_proj")[16 * rank : 16 * rank + 16] for each in "qkvg"]
        parts += [
            tensor(layer, "self_attn.f_a_proj"),
            tensor(layer, "self_attn.b_proj")[2 * rank : 2 * rank + 2],
        ]
        assert np.array_equal(sample.weight, np.concatenate(parts))


def test_the_gate_takes_mla_layers_only_counted_from_one(folder):
    found = samples(folder, "gate", 8, 16, 128)
    assert set(found) == {(3, rank) for rank in range(8)}
    for (layer, rank), sample in found.items():
        assert np.array_equal(sample.weight, tensor(layer, "self_attn.g_proj")[16 * rank : 16 * rank + 16])


def test_the_tail_takes_its_own_norm(folder):
    found = samples(folder, "tail", 3, 128, 64)
    assert set(found) == {(1,), (2,), (3,)}
    for (layer,), sample in found.items():
        assert np.array_equal(sample.weight, tensor(layer, "block_sparse_moe.routed_expert_up_proj"))
        assert np.array_equal(sample.rms_weight(), tensor(layer, "block_sparse_moe.routed_expert_norm"))


def test_a_hidden_state_is_an_embedding_row_through_the_input_norm(folder):
    ((layer, _), sample), *_ = samples(folder, "kda", 1, 74, 128).items()
    rows = TENSORS["language_model.model.embed_tokens.weight"].astype(float)
    normed = (
        rows
        / np.sqrt((rows**2).mean(1, keepdims=True) + 1e-5)
        * tensor(layer, "input_layernorm").astype(float)
    )
    hidden = sample.activations(1, np.random.default_rng(0)).astype(float)
    assert np.isclose(normed, hidden, rtol=2**-8, atol=0).all(axis=1).sum() == 1


def test_captured_activations_are_used(folder):
    captured = tensor(0, "self_attn.f_a_proj")
    save_file(
        {"language_model.model.layers.3.self_attn.g_proj.input": captured}, f"{folder}/inputs.safetensors"
    )
    sample = open_bank(folder).kimi("gate", Draw(0, 0), 16, 128)
    assert sample.provenance.activations == "captured"
    assert (sample.activations(1, np.random.default_rng(0)) == captured).all(axis=1).any()


def test_a_contract_runs_on_the_native_slices(folder, tmp_path):
    contract = small_contract(tmp_path, "kda_input", shapes="{ m = 1, n = 74, k = 128 }")
    result = run_here(contract, _torch.kda_input, bank=folder)
    assert (result.verdict, {case.source for case in result.cases}) == ("pass", {"native", "probe"})


def test_a_larger_shape_or_another_model_gives_a_mosaic(folder, tmp_path):
    assert open_bank(folder).kimi("kda", Draw(0, 0), 75, 128).provenance.source == "mosaic"
    other = save_sharded(tmp_path / "other", TENSORS, {"model_type": "llama"})
    assert open_bank(other).kimi("kda", Draw(0, 0), 74, 128).provenance.source == "mosaic"


def test_a_missing_tensor_or_layer_list_is_an_error(tmp_path):
    partial = save_sharded(tmp_path / "a", {k: v for k, v in TENSORS.items() if "b_proj" not in k}, CONFIG)
    with pytest.raises(BankError, match=r"no tensor .*b_proj"):
        open_bank(partial).kimi("kda", Draw(0, 0), 74, 128)
    unlisted = save_sharded(tmp_path / "b", TENSORS, {"model_type": "kimi_k3"})
    with pytest.raises(BankError, match="full_attn_layers"):
        open_bank(unlisted).kimi("gate", Draw(0, 0), 16, 128)


def test_kv_cases_take_the_keys_and_values_of_the_mla_layers(folder):
    def normed(x, weight):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * tensor(3, weight).astype(float)

    def through(x, name):
        return x @ tensor(3, f"self_attn.{name}").astype(float).T

    x = normed(TENSORS["language_model.model.embed_tokens.weight"].astype(float), "input_layernorm")
    latent = normed(through(x, "kv_a_proj_with_mqa")[:, :32], "self_attn.kv_a_layernorm")
    heads = through(latent, "kv_b_proj").reshape(len(x), 4, 16 + 8)
    queries = through(normed(through(x, "q_a_proj"), "self_attn.q_a_layernorm"), "q_b_proj")
    meant = np.hstack(
        [queries[:, :40], heads[..., :16].reshape(-1, 64)[:, :24], heads[..., 16:].reshape(-1, 32)]
    )
    for entry in range(4):
        found, provenance = open_bank(folder).attention(Draw(entry, 0), 1, {"q": 40, "k": 24, "v": 32})
        assert set(re.findall(r"layers\.(\d+)", provenance.weights)) == {"3"}
        assert np.isclose(meant, np.hstack(found).astype(float), atol=0.05).all(axis=1).sum() == 1


def test_an_exported_bank_keeps_kv_cases_off_the_kda_layers(folder, tmp_path):
    (tmp_path / "small.safetensors").write_bytes(export(open_bank(folder), 4, 150_000))
    result = run_here(
        small_contract(tmp_path, "kv_read"), _torch.kv_read, bank=f"{tmp_path}/small.safetensors"
    )
    weights = [case.weights for case in result.cases if case.weights]
    assert result.verdict == "pass" and weights and all("3.self_attn.kv_a_proj" in each for each in weights)

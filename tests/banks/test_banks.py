import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelproof.fixtures._bank import Draw, project, rms
from kernelproof.fixtures._export import export
from kernelproof.fixtures._files import BankError
from kernelproof.fixtures._locate import open_bank
from support.checkpoints import BF16, llama, save_sharded
from support.running import kernelproof, read_strict_json, small_contract

TENSORS = llama()


@pytest.fixture
def folder(tmp_path):
    return save_sharded(tmp_path / "llama", TENSORS, {"rms_norm_eps": 1e-6})


def test_each_case_takes_other_weights_even_past_the_last_matrix(folder):
    found = [open_bank(folder).matrix(Draw(entry, 0)) for entry in range(30)]
    assert [each.provenance.source for each in found] == ["native"] * 24 + ["mosaic"] * 6
    assert len({each.weight.tobytes() for each in found}) == 30
    assert all(np.array_equal(each.weight, TENSORS[each.provenance.weights]) for each in found[:24])
    assert open_bank(folder).matrix(Draw(0, 1)).provenance != found[0].provenance


def test_a_mosaic_of_one_small_matrix_never_repeats_a_row_or_a_token(tmp_path):
    matrix = TENSORS["model.layers.0.self_attn.q_proj.weight"]
    save_file({"w": matrix}, tmp_path / "one.safetensors")
    sample = open_bank(str(tmp_path / "one.safetensors")).matrix(Draw(0, 0), 500, 64 * 70)
    assert (sample.provenance.source, sample.provenance.activations) == ("mosaic", "derived from weight rows")
    assert np.isin(sample.weight.view(np.uint16), matrix.view(np.uint16)).all()
    for band in np.split(sample.weight, 70, axis=1):
        assert len({row.tobytes() for row in band}) == 500
    slices = sample.activations(1, np.random.default_rng(0)).reshape(70, 64)
    assert len({each.tobytes() for each in slices}) == 70


def test_what_meets_a_projection_has_its_size(folder):
    sample, rng = open_bank(folder).matrix(Draw(0, 0), 300, 256), np.random.default_rng(0)
    x = sample.activations(1, rng)
    assert rms(sample.beside(x, rng)) == pytest.approx(rms(project(x, sample.weight)), rel=0.01)


def test_memory_follows_the_case(tmp_path):
    save_file({"layers.0.big.weight": np.ones((8192, 4096), BF16)}, tmp_path / "big.safetensors")
    tracemalloc.start()
    open_bank(str(tmp_path)).matrix(Draw(0, 0), 64, 4096).activations(2, np.random.default_rng(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 < (tmp_path / "big.safetensors").stat().st_size / 8


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_wider_weights_are_rounded_to_bf16(tmp_path, dtype):
    save_file({"w": np.full((8, 8), 1 + 3 / 256, dtype)}, tmp_path / "w.safetensors")
    assert (open_bank(str(tmp_path)).matrix(Draw(0, 0)).weight == BF16(1 + 4 / 256)).all()


def test_nan_weights_and_a_bank_with_no_matrix_are_errors(tmp_path):
    save_file({"w": np.full((8, 8), np.nan, BF16)}, tmp_path / "nan.safetensors")
    with pytest.raises(BankError, match="w holds NaN"):
        open_bank(str(tmp_path / "nan.safetensors")).matrix(Draw(0, 0))
    save_file({"w": np.ones((8, 8), np.int8)}, tmp_path / "int.safetensors")
    with pytest.raises(BankError, match="no weight matrix"):
        open_bank(str(tmp_path / "int.safetensors"))


def test_offline_only_an_unnamed_bank_gives_way_to_synthetic(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = ["check", small_contract(tmp_path, "e4m3_decode"), "--kernel", "torch", "--cases", 1]
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "./missing", "missing.safetensors"):
        done = kernelproof(*command, "--bank", name, cwd=tmp_path, env=env)
        assert done.returncode == 2 and name in done.stderr
    done = kernelproof(*command, "--json", "out.json", cwd=tmp_path, env=env)
    assert done.returncode == 0 and "SYNTHETIC" in done.stdout
    assert read_strict_json(tmp_path / "out.json")["results"][0]["cases"][0]["source"] == "synthetic"


def test_an_export_fits_its_size_and_holds_the_real_rows(folder, tmp_path):
    content = export(open_bank(folder), layers=2, max_bytes=100_000)
    assert 70_000 < len(content) <= 100_000
    (tmp_path / "bank.safetensors").write_bytes(content)
    bank = open_bank(str(tmp_path / "bank.safetensors"))
    assert bank.origin.endswith(f"exported from {folder}") and bank.model.epsilon == 1e-6
    sample = bank.matrix(Draw(0, 0))
    assert sample.provenance.activations == "derived from embedding rows"
    assert sample.weight.tobytes() in TENSORS[sample.provenance.weights].tobytes()
    with pytest.raises(BankError, match="do not fit"):
        export(open_bank(folder), layers=4, max_bytes=10_000)


def test_export_keeps_an_existing_file(folder, tmp_path):
    command = ["bank", "export", "out.safetensors", "--bank", folder]
    assert kernelproof(*command, cwd=tmp_path).returncode == 0
    written = (tmp_path / "out.safetensors").read_bytes()
    again = kernelproof(*command, "--layers", 1, cwd=tmp_path)
    assert again.returncode == 2 and "--force" in again.stderr
    assert (tmp_path / "out.safetensors").read_bytes() == written


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    stored = Path(__file__).with_name("format-1.safetensors")
    bank = open_bank(str(stored))
    assert bank.origin.endswith("exported from generated") and bank.matrix(Draw(0, 0)).weight.shape == (
        16,
        16,
    )
    (tmp_path / "new.safetensors").write_bytes(stored.read_bytes().replace(b'format\\": 1', b'format\\": 2'))
    with pytest.raises(BankError, match="format 2"):
        open_bank(str(tmp_path / "new.safetensors"))

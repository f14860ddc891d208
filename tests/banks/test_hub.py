"""Banks from a hub of the test's own, through the commands."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kernelproof.fixtures._files import BankError
from kernelproof.fixtures._locate import open_bank
from support.campaigns import results
from support.checkpoints import KIMI_LAYER, in_fp4, kimi, llama, quantized, save_sharded
from support.hub import commit_of, serving
from support.running import kernelproof, small_contract

SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "home") as server:
        server.run = lambda *words, **more: kernelproof(*words, cwd=tmp_path, env=server.environment | more)
        server.export = lambda bank, **more: server.run(
            "bank", "export", "out", "--force", "--bank", bank, **more
        )
        yield server


def same(first, second):
    return first.keys() == second.keys() and all(first[k].tobytes() == second[k].tobytes() for k in first)


def test_a_night_says_its_size_first_and_fetches_only_its_rows(hub, tmp_path):
    tensors, config = kimi()
    for layer in range(4):
        name = KIMI_LAYER.format(layer, "block_sparse_moe.experts.0.w1")
        tensors[name + "_packed"] = np.ones((2048, 4096), np.uint8)
        tensors[name + "_scale"] = np.ones((2048, 256), np.uint8)
    folder = save_sharded(tmp_path / "kimi", tensors, config)
    hub.repos["moon/K3"] = {"main": folder}
    contract = small_contract(tmp_path, "kda_input", shapes="{ m = 1, n = 74, k = 128 }")
    night = ("campaign", "nightly", "--contract", contract, "--kernel", "torch", "--cases", 2, "--store")
    done = hub.run(*night, "hub.db", "--bank", "moon/K3")
    assert done.returncode == 0, done.stdout + done.stderr
    fetched = sum(size for name, size in hub.sent if name.endswith(".safetensors"))
    assert fetched < 400_000
    sizes = re.search(r"is ([\d.]+) MiB on the hub.*fetches up to ([\d.]+) MiB.*has begun", done.stderr, re.S)
    assert float(sizes[1]) == pytest.approx(34.5, abs=0.2)
    assert fetched - 20_000 < float(sizes[2]) * 2**20 < fetched  # the rest are headers
    for store, bank in (("offline.db", "moon/K3"), ("local.db", folder)):
        assert hub.run(*night, store, "--bank", bank, HF_HUB_OFFLINE="1").returncode == 0
    figures = [
        [case.quantization for case in results(tmp_path / store)[0].cases]
        for store in ("hub.db", "offline.db", "local.db")
    ]
    assert figures[0] == figures[1] == figures[2]


@pytest.mark.parametrize("ranges", [True, False])
def test_rows_from_the_hub_are_those_of_the_folder(hub, tmp_path, ranges):
    tensors = quantized(llama(layers=1, hidden=384), (128, 128), "_scale_inv")[0]
    hub.repos["a/b"], hub.ranges = {"main": save_sharded(tmp_path / "fp8", tensors, {})}, ranges
    exports = []
    for bank in ("a/b", tmp_path / "fp8"):
        done = hub.run("bank", "export", "out", "--force", "--bank", bank)
        assert done.returncode == 0, done.stderr
        exports.append(load_file(tmp_path / "out"))
    assert same(*exports)


def test_of_stacked_fp4_experts_only_the_rows_that_are_read_are_fetched(hub, tmp_path):
    weights = np.random.default_rng(0).standard_normal((2, 2048, 1024))
    tensors = in_fp4("layers.0.experts.up", weights, "gpt-oss")[0]
    tensors |= in_fp4("layers.0.attn.o", weights[0, :64], "compressed-nvfp4")[0]
    hub.repos["a/b"] = {"main": save_sharded(tmp_path / "fp4", tensors, {})}
    exports = []
    for bank in ("a/b", tmp_path / "fp4"):
        done = hub.run("bank", "export", "out", "--force", "--max-mb", 1, "--bank", bank)
        assert done.returncode == 0 and "from MXFP4 and NVFP4" in done.stdout, done.stdout + done.stderr
        exports.append(load_file(tmp_path / "out"))
    assert len(exports[0]) == 3 and same(*exports)
    assert sum(size for _, size in hub.sent) < 0.7 * sum(each.nbytes for each in tensors.values())


def test_a_revision_and_its_cache_folder_are_banks(hub, tmp_path):
    for name, factor in (("main", 1), ("v2", 2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        save_file({k: v * factor for k, v in llama().items()}, tmp_path / name / "model.safetensors")
    hub.repos["a/b"] = {"main": tmp_path / "main", "refs/pr/2": tmp_path / "v2"}
    cache, commit = tmp_path / "home/hub/models--a--b", commit_of(tmp_path / "v2")
    assert f"a/b@{commit}" in hub.export("a/b@refs/pr/2").stdout
    second = load_file(tmp_path / "out")
    assert hub.export(cache).returncode == 0 and same(load_file(tmp_path / "out"), second)
    assert hub.export("a/b").returncode == 0 and not same(load_file(tmp_path / "out"), second)
    assert commit_of(tmp_path / "main") in open_bank(str(cache)).origin
    assert commit in open_bank(f"{cache}@{commit}").origin
    (cache / "refs/main").unlink()
    with pytest.raises(BankError, match="several revisions"):
        open_bank(str(cache))


@pytest.mark.parametrize(
    ("bank", "words"),
    [
        ("a/gated", "is gated"),
        ("a/private", "has no such repository"),
        ("a/b@v9", "has no revision 'v9'"),
        ("a/b@lacking", f"has no {SHARD}"),
        ("a/b@cut", f"{SHARD} is truncated"),
        ("a/b@pickled", "neither model.safetensors nor"),
    ],
)
def test_what_the_hub_cannot_give_is_named(hub, tmp_path, bank, words):
    names = ("lacking", "cut", "pickled")
    hub.repos = {"a/gated": "gated", "a/b": {n: save_sharded(tmp_path / n, llama(), {}) for n in names}}
    (tmp_path / "lacking" / SHARD).unlink()
    (tmp_path / "cut" / SHARD).write_bytes((tmp_path / "cut" / SHARD).read_bytes()[:-9])
    (tmp_path / "pickled/model.safetensors.index.json").unlink()
    done = hub.export(bank)
    assert done.returncode == 2 and words in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.parametrize("command", [("campaign", "nightly", "--store", "out"), ("bank", "export", "out")])
def test_offline_the_default_bank_does_not_give_way_to_synthetic(hub, tmp_path, command):
    more = ("--contract", small_contract(tmp_path, "e4m3_decode"), "--kernel", "torch")
    done = hub.run(*command, *more * (command[0] == "campaign"), HF_HUB_OFFLINE="1")
    assert (done.returncode, "cannot be downloaded" in done.stderr) == (2, True), done.stdout
    assert "SYNTHETIC" not in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("pattern", ["model-{:05}-of-000003", "model-{}-of-3", "part_{:03}_of_003"])
@pytest.mark.parametrize("missing", [1, 3])
def test_a_missing_shard_is_noticed_however_it_is_numbered(tmp_path, pattern, missing):
    for number in (1, 2, 3):
        save_file(llama(layers=1), tmp_path / f"{pattern.format(number)}.safetensors")
    assert open_bank(str(tmp_path))
    (tmp_path / f"{pattern.format(missing)}.safetensors").unlink()
    with pytest.raises(BankError, match=f"{pattern.format(missing)}.safetensors is missing"):
        open_bank(str(tmp_path))

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelproof.fixtures._bank import Draw
from kernelproof.fixtures._files import BankError
from kernelproof.fixtures._locate import open_bank
from support.checkpoints import BF16, llama, save_sharded
from support.running import kernelproof

INDEX, CONFIG, SHARD = "model.safetensors.index.json", "config.json", "model-00003-of-00003.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def folder(tmp_path):
    return Path(save_sharded(tmp_path / "mon modèle [1]", llama(), {"rms_norm_eps": 1e-6}))


def replace_by(make):
    return lambda path: (path.unlink(), make(path))


def moved_to(shard):
    return lambda index: index.write_text(index.read_text().replace(SHARD, shard))


def archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", "")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        *(
            (name, lambda path: path.write_text(POINTER), "Git LFS pointer")
            for name in (SHARD, INDEX, CONFIG)
        ),
        *((name, replace_by(os.mkfifo), "not a regular file") for name in (SHARD, INDEX, CONFIG)),
        *(
            (name, replace_by(lambda path: path.symlink_to("gone")), "No such file")
            for name in (INDEX, CONFIG)
        ),
        *((SHARD, lambda path, size=size: os.truncate(path, size), "truncated") for size in (0, 5, 50, 9000)),
        (SHARD, Path.unlink, f"'{SHARD}', which is missing"),
        (SHARD, lambda path: (path.unlink(), path.with_name(INDEX).unlink()), f"{SHARD} is missing"),
        (SHARD, lambda path: save_file({"w": np.ones(1)}, path), "though the index puts it there"),
        (SHARD, archive, "never loaded"),
        (INDEX, moved_to(f"../mon modèle [1]/{SHARD}"), "outside its folder"),
        (INDEX, lambda index: moved_to(str(index.with_name(SHARD)))(index), "outside its folder"),
        (INDEX, moved_to("a\\u0000\\n" + "b" * 5000), "missing"),
        (INDEX, lambda path: path.write_text('{"weight_map": {"w": 1}}'), "no weight_map"),
        (CONFIG, lambda path: path.write_text("{\n}}"), "not valid JSON: Extra data at line 2"),
        (CONFIG, lambda path: path.write_text("[]"), "JSON object"),
        (CONFIG, lambda path: path.write_text("[" * 100_000), "nested deeper"),
        (CONFIG, lambda path: os.truncate(path, 1 << 30), "limit of 256 MiB"),
        (CONFIG, lambda path: path.write_text('{"rms_norm_eps": true}'), "rms_norm_eps"),
    ],
)
def test_a_damaged_bank_is_refused_in_one_line_as_it_is_opened(folder, name, damage, cause):
    damage(folder / name)
    with pytest.raises(BankError, match=cause) as error:
        open_bank(str(folder))
    assert "\n" not in str(error.value) and len(str(error.value)) < 600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_folder_that_has_been_through_windows_and_macos(folder, encoding):
    clean = open_bank(str(folder)).matrix(Draw(3, 0))
    for path in folder / INDEX, folder / CONFIG:
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (folder / f"._{SHARD}").write_bytes(b"\0\5\26\7")
    bank = open_bank(str(folder))
    assert bank.model.epsilon == 1e-6 and np.array_equal(bank.matrix(Draw(3, 0)).weight, clean.weight)


def test_a_shard_that_changes_during_a_run_is_not_misread(folder):
    bank = open_bank(str(folder))
    save_file({"w": np.ones((999, 999), BF16)}, folder / SHARD)
    with pytest.raises(BankError, match="changed or removed during the run"):
        bank.matrix(Draw(0, 0), 2000, 64)


def test_the_command_gives_one_line_and_exit_2(tmp_path):
    save_file({"w": np.full((8, 8), np.nan, np.float32)}, tmp_path / "nan.safetensors")
    done = kernelproof("bank", "export", "out.safetensors", "--bank", "nan.safetensors", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "w holds NaN" in done.stderr

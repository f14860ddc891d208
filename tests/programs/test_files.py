"""The files of the protocol, and the names of programs."""

import json
import struct
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import save_file

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_processes
from kernelproof._execution.names import command_of, is_program, kernel_files
from kernelproof._model.job import Job
from kernelproof._tensor_files import read_tensors
from kernelproof.kernels._registry import Request

SAMPLE = Path(__file__).with_name("protocol-1.safetensors")


def contents(path):
    with safe_open(path, "np") as file:
        return file.metadata(), dict(deserialize(path.read_bytes()))


def test_a_program_is_given_a_file_of_version_1(tmp_path):
    operands = {
        "k": np.array([[[1.5, -3.0, 1000.0]]], ml_dtypes.bfloat16),
        "v": np.array([[[0.0, 0.25, -0.0]]], ml_dtypes.bfloat16),
        "k_cache": np.zeros((1, 1, 1, 3), ml_dtypes.float8_e4m3fnuz),
        "v_cache": np.zeros((1, 1, 1, 3), ml_dtypes.float8_e4m3fnuz),
        "slot_mapping": np.array([0], np.int64),
        "k_scale": 0.1,
        "v_scale": 2.0,
    }
    copy = tmp_path / "copy"
    executor = in_processes(f'sh -c \'cp "$1" "$0"\' {copy}', "cpu", 60)
    executor.load(Request("kv_store", "e4m3fnuz", "reciprocal", ()))
    executor.submit(Job(operands, ("k_cache", "v_cache")))
    executor.collect()
    executor.close()
    assert contents(copy) == contents(SAMPLE)
    start = 8 + int.from_bytes(copy.read_bytes()[:8], "little")
    header = copy.read_bytes()[8:start].decode("ascii").rstrip()
    assert header == json.dumps(json.loads(header), separators=(",", ":"))
    for name, tensor in read_tensors(copy).items():
        assert (start + json.loads(header)[name]["data_offsets"][0]) % tensor.itemsize == 0
    assert read_tensors(SAMPLE)["k_cache"].dtype == ml_dtypes.float8_e4m3fnuz
    scale = dict(deserialize(SAMPLE.read_bytes()))["k_scale"]
    assert (scale["dtype"], scale["shape"], scale["data"]) == ("F32", [], struct.pack("<f", 0.1))


def test_what_the_library_writes_is_read(tmp_path):
    tensors = {"b": np.arange(6, dtype="f2").reshape(2, 3), "a": np.array(7), "none": np.zeros((0, 2), "f4")}
    save_file(tensors, tmp_path / "file", {"any": "metadata"})
    np.testing.assert_equal(read_tensors(tmp_path / "file"), tensors)


def test_a_file_that_is_cut_anywhere_or_too_long_is_refused(tmp_path):
    whole = SAMPLE.read_bytes()
    for content in [*(whole[:end] for end in range(len(whole))), whole + b"\0"]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=r"header|not fully covered"):
            read_tensors(tmp_path / "file")


ENTRY = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("[]", "invalid JSON"),
        ("[" * 9999, "invalid JSON"),
        (json.dumps({"a": ENTRY, "b": ENTRY | {"data_offsets": [4, 8]}}).replace('"b"', '"a"'), "offset"),
        ({"a": 1}, "invalid type"),
        ({"a": ENTRY | {"shape": [-2, -2]}}, "invalid value"),
        ({"a": ENTRY | {"dtype": "FP8"}}, "unknown variant `FP8`"),
        ({"a": ENTRY | {"shape": [5]}}, "invalid shape"),
        ({"a": ENTRY, "b": ENTRY}, "invalid offset"),
        ({"a": ENTRY | {"dtype": "F4", "shape": [8]}}, "dtype F4"),
    ],
    ids=range(9),
)
def test_a_damaged_header_is_named(tmp_path, header, cause):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(text)) + text + bytes(4))
    with pytest.raises(ValueError, match=cause):
        read_tensors(tmp_path / "file")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "é d").mkdir()
    for name in ("store", "é d/st:ore", "é d/k.py", "torch"):
        (tmp_path / name).touch(0o755)
    (tmp_path / "table.bin").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("kernel", "command"),
    [
        ("store", ["store"]),
        ("./store --device cuda:0", ["store", "--device", "cuda:0"]),
        ("./store --run k.py:f", ["store", "--run", "k.py:f"]),
        ("é d/st:ore", ["é d/st:ore"]),
        ("'é d/st:ore' 'a b' *", ["é d/st:ore", "a b", "*"]),
        ("./torch", ["torch"]),
    ],
)
def test_the_command_of_a_program(folder, kernel, command):
    assert is_program(kernel) and command_of(kernel) == [str(folder / command[0]), *command[1:]]


@pytest.mark.parametrize("kernel", ["torch", "k.py:f", "é d/k.py:f", "no such/k.py:f", "a.b:c.d", "ls"])
def test_what_is_no_program_has_no_files(folder, kernel):
    assert not is_program(kernel) and kernel_files(kernel) == []


def test_the_files_of_a_program(folder):
    assert kernel_files("./store -v --table=table.bin missing 'é d'") == [
        folder / "store",
        folder / "table.bin",
    ]
    assert kernel_files(f"{sys.executable} table.bin") == [Path(sys.executable), folder / "table.bin"]


@pytest.mark.parametrize(
    ("kernel", "device", "cause"),
    [
        ("./missing", None, "does not exist"),
        ("table.bin", None, "not an executable file"),
        ("./store 'open", None, "no closing quotation"),
        ("./store", "tpu", "not supported"),
    ],
)
def test_bad_input(folder, kernel, device, cause):
    with pytest.raises(InputError, match=cause):
        in_processes(kernel, device, 1)


def test_a_program_is_not_given_what_no_tensor_can_hold():
    executor = in_processes("/bin/true", "cpu", 60)
    executor.load(Request("any", "e4m3", None, ()))
    executor.submit(Job({"x": np.ones(3, np.float32), "count": 2, "bias": None}))
    outcome = executor.collect()
    executor.close()
    assert outcome.status == "unsupported" and "`bias` is neither" in outcome.message

import sys

import numpy as np
import pytest

from kernelproof._cli import main
from kernelproof._hunting import saved
from kernelproof._hunting.search import Hunt
from kernelproof._running import memory

GEMM = """
def f(x, weight, scale):
    x, weight = x.float(), weight.float()
    {fault}
    return (x @ weight.T * scale).bfloat16()
"""
NARROW = 'extends = "gemm_row"\nshapes = [{ m = 2, n = 5, k = 24 }]\n'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(line, fault="pass", device="cpu"):
        (tmp_path / "k.py").write_text(GEMM.format(fault=fault))
        monkeypatch.setattr(
            sys, "argv", ["kernelproof", *line.split(), "--kernel=k.py:f", f"--device={device}"]
        )
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return command


def test_a_failure_is_shrunk_saved_and_replayed(run, tmp_path):
    fault = "if len(x) >= 3 and x.shape[1] >= 10: x[:, 9] = 0"
    status, text = run("hunt gemm_row --seconds 30", fault)
    [file] = (path for path in tmp_path.iterdir() if path.name != "k.py")
    assert status == 1
    assert f"kernelproof replay {file.name} --kernel k.py:f" in text
    arguments = saved.read(file).operands.arguments
    assert (arguments["x"].shape, arguments["weight"].shape) == ((3, 10), (1, 10))
    assert np.count_nonzero(arguments["x"]) == 1
    assert run(f"replay {file.name}", fault)[0] == 1
    assert run(f"replay {file.name}")[0] == 0


def test_a_narrowed_contract_keeps_its_shapes_and_travels_with_the_case(run, tmp_path):
    (tmp_path / "c.toml").write_text(NARROW)
    status, text = run("hunt c.toml --seconds 30 --out case", "x[:, -1] = 0")
    assert status == 1
    assert "m2-n5-k24" in text
    (tmp_path / "c.toml").unlink()
    assert run("replay case", "x[:, -1] = 0")[0] == 1


def test_to_refuse_an_unlisted_shape_is_no_failure(run, tmp_path):
    status, text = run("hunt gemm_row --seconds 2", "if len(x) in range(10, 16): raise ValueError('no')")
    assert status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["k.py"]
    assert "passed" in text


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [("raise ValueError('no')", 1, "requires"), ("raise ValueError('not on a cpu')", 3, "No evidence")],
)
def test_refusing_every_case(run, tmp_path, fault, status, words):
    (tmp_path / "c.toml").write_text(NARROW)
    found, text = run("hunt c.toml --seconds 0.5", fault)
    assert found == status
    assert words in text


@pytest.mark.parametrize(
    "flags", ["--out kept", "--seconds 0", "--seconds nan", "--seed -1", "--out no/file"]
)
def test_bad_input(run, tmp_path, flags):
    (tmp_path / "kept").write_text("mine")
    assert run(f"hunt gemm_row {flags}")[0] == 2
    assert (tmp_path / "kept").read_text() == "mine"


def test_a_listed_shape_that_is_skipped_is_no_evidence_though_others_pass(run, tmp_path):
    (tmp_path / "c.toml").write_text(NARROW.replace("}]", "}, { m = 3, n = 5, k = 24 }]"))
    status, text = run("hunt c.toml --seconds 3", "if len(x) == 3: raise ValueError('not on a cpu')")
    assert status == 3 and "No evidence: probe-" in text


def test_an_assert_refuses_an_unlisted_shape_too(run, tmp_path):
    ends = "probe_shapes = [{ m = 1, n = 1, k = 1 }, { m = 9, n = 9, k = 9 }]"
    keys = NARROW.replace("extends", "operation") + ends + '\n[implementation]\naccumulator = "float32"'
    (tmp_path / "c.toml").write_text(keys)
    status, text = run("hunt c.toml --seconds 3", "assert len(x) in (1, 2, 9)")
    assert status == 0 and "refuses a shape that is not listed" in text


def test_a_hunt_that_is_stopped_saves_the_failure_that_it_has(run, tmp_path, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Hunt, "_cut_sizes", interrupted)
    (tmp_path / "c.toml").write_text(NARROW)
    assert run("hunt c.toml --seconds 1 --out case", "x[:, -1] = 0")[0] == 1
    assert saved.read(tmp_path / "case").case.shape.label == "m2-n5-k24"
    (tmp_path / "pyproject.toml").write_text(
        '[tool.kernelproof]\nkernels = { "k.py:f" = ["c.toml"] }\nknown_failures = [{ kernel = "k.py:f", '
        'contracts = ["c.toml"], cases = ["*"], checks = ["envelope"], reason = "on record" }]'
    )
    status, text = run("replay case", "x[:, -1] = 0")
    assert status == 0 and "Known failure: on record" in text


def test_a_kernel_that_launches_nothing_on_an_emulated_device_is_no_evidence(run, tmp_path):
    (tmp_path / "c.toml").write_text(NARROW)
    assert run("hunt c.toml --seconds 0.5 --out case", "x[:, -1] = 0")[0] == 1
    for line in ("hunt c.toml --seconds 0.5", "replay case"):
        status, text = run(line, device="gfx950")
        assert status == 3 and "launched no machine code" in text


def test_a_hunt_builds_no_case_that_does_not_fit_in_memory(run, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "available", lambda: 0)
    (tmp_path / "c.toml").write_text(NARROW)
    status, text = run("hunt c.toml --seconds 1")
    assert status == 2 and "of memory" in text

import io
import json
from contextlib import redirect_stdout
from dataclasses import asdict

import pytest

from kernelproof._mutation.source import mutate_source
from kernelproof._mutation.source_report import show
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract

GEMM = 'extends = "gemm_row"\nshapes = [{ m = 2, n = 5, k = 24 }]\n'
DECODE = 'extends = "e4m3_decode"\nshapes = [{ size = [300] }]\n'


@pytest.fixture
def mutate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def run(contract, kernel="k.py:f", timeout=60.0, **modules):
        files = {"c.toml": contract} | {f"{name}.py": text for name, text in modules.items()}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        options = Options(bank="synthetic", device="cpu", cases=1, timeout=timeout)
        report = mutate_source(load_contract("c.toml"), kernel, options, None)
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
        return report

    return run


def fates(report):
    return {(edit.before, edit.after): edit.fate for edit in report.edits}


def shown(report):
    with redirect_stdout(io.StringIO()) as text:
        show(report)
    return text.getvalue()


def test_survivors_are_listed_by_line_and_raising_is_not_a_catch(mutate):
    report = mutate(
        GEMM,
        "k:f",
        k="import helper\n"
        "def f(x, weight, scale):\n"
        "    if x.is_meta:\n"
        "        return x / 3\n"
        "    return (helper.dot(x, weight) * scale).bfloat16()\n",
        helper="def dot(x, bold):\n    return x.float() @ bold.float().T / [1][bold is None]\n",
    )
    found = fates(report)
    assert found["helper.dot(x, weight) * scale", "helper.dot(x, weight)"] == "caught"
    assert found["x.float()", "x"] == "raised"
    survivors = [(edit.file, edit.line, edit.ran) for edit in report.edits if edit.fate == "survived"]
    assert survivors == [("helper.py", 2, True), ("k.py", 4, False)]
    assert report.status == 1
    assert json.loads(json.dumps(asdict(report)))["status"] == 1
    for text in ("helper.py:2", "[1][bold is None]", "never ran"):
        assert text in shown(report)


def test_no_edit_is_caught_for_the_harm_that_another_did(mutate):
    report = mutate(
        DECODE,
        timeout=2,
        k="import os, torch\n"
        "def f(codes):\n"
        "    if 4 / 2 == 4:\n"
        "        torch.harm = 1\n"
        "    if 6 / 2 == 6 and hasattr(torch, 'harm'):\n"
        "        os._exit(1)\n"
        "    if 8 / 2 == 8:\n"
        "        torch.harm = 1\n"
        "        return None\n"
        "    one = 1 / 1\n"
        "    while 10 / 2 == 10:\n"
        "        pass\n"
        "    return codes.float().add(1) if hasattr(torch, 'harm') else codes.type(torch.float32)\n",
    )
    found = fates(report)
    assert found["6 / 2", "6"] == found["1 / 1", "1"] == "survived"
    assert found["4 / 2", "4"] == found["8 / 2", "8"] == "caught"
    assert found["10 / 2", "10"] == "hung"


def test_triton_source_is_edited_and_emulated(mutate):
    pytest.importorskip("triton")
    report = mutate(
        'extends = "e4m3_decode"\nshapes = [{ size = [300] }]\nsweep = false',
        k="import torch, triton, triton.language as tl\n"
        "@triton.jit\n"
        "def decode(codes, out, size):\n"
        "    index = tl.program_id(0) * 256 + tl.arange(0, 256)\n"
        "    inside = index < size\n"
        "    tl.store(out + index, tl.cast(tl.load(codes + index, mask=inside), tl.float32), mask=inside)\n"
        "def f(codes, out=None):\n"
        "    if not codes.is_contiguous() or not (out is None or out.is_contiguous()):\n"
        "        raise ValueError('strided')\n"
        "    out = torch.empty(len(codes)) if out is None else out\n"
        "    if codes.is_meta:\n"
        "        return len(codes) // 2\n"
        "    decode[(triton.cdiv(len(codes), 256),)](codes, out, len(codes))\n"
        "    return out\n",
    )
    by_before = {edit.before: edit for edit in report.edits}
    assert by_before["tl.program_id(0) * 256"].fate == "caught"
    assert by_before["index < size"].check == "memory"
    assert by_before["len(codes) // 2"].ran is False
    assert report.emulated == "gfx950"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("return codes.float()", 0, "1 caught"),
        ("return codes.float() / 2", 1, "unedited kernel does not pass"),
        ("raise ValueError('not on the cpu')", 3, "refuses this device"),
    ],
)
def test_status(mutate, body, status, words):
    report = mutate(DECODE, k=f"def f(codes):\n    {body}\n")
    assert report.status == status
    assert words in shown(report)
    assert bool(report.edits) == (status == 0)

import ast
import textwrap

import pytest

from kernelproof._errors import InputError
from kernelproof._mutation.source_edits import find_edits
from kernelproof._mutation.source_reach import reach

HEAD = "import torch\nimport triton.language as tl\n"


def edits_of(folder, body):
    (folder / "k.py").write_text(f"{HEAD}def f():\n{textwrap.indent(body, '    ')}\n")
    return list(find_edits(reach(f"{folder}/k.py:f")))


@pytest.mark.parametrize(
    ("body", "afters"),
    [
        ("a * b", ["a", "b"]),
        ("2 * b", ["b"]),
        ("a / b", ["a"]),
        ("a /= b", ["pass"]),
        ("torch.mul(a, b, out=o)", ["o.copy_(a)", "o.copy_(b)"]),
        ("a.mul_(b)", ["a"]),
        ("tl.math.div_rn(a, b)", ["a"]),
        ("tl.load(p, mask=m, other=0.0, cache_modifier=c)", ["tl.load(p, cache_modifier=c)"]),
        ("tl.load(p, m, 0.0)", ["tl.load(p)"]),
        ("tl.store(p, v, m)", ["tl.store(p, v)"]),
        ("tl.store(p, v)", []),
        ("torch.where(m, a, b)", ["a", "b"]),
        ("a.where(m, b)", ["a", "b"]),
        ("a.masked_fill(m, 0)", ["a"]),
        ("m & n", ["m", "n"]),
        ("a.to(tl.float32)", ["a"]),
        ("a.to(b.device)", []),
        ("torch.mm(a, b).bfloat16()", ["torch.mm(a, b)"]),
        ("float(a)", []),
        ("torch.clamp(a, -1, 1)", ["a"]),
        ("tl.minimum(a, 448)", ["a"]),
        ("0 <= a < b", ["0 < a < b", "0 <= a <= b"]),
        ("range(n)", ["range(n + 1)", "range(n - 1)"]),
        ("a[:n, None]", ["a[:n + 1, None]", "a[:n - 1, None]"]),
        ("assert a < b", []),
        ("if a < b:\n    raise ValueError(a * b)", []),
    ],
)
def test_edits(tmp_path, body, afters):
    edits = edits_of(tmp_path, body)
    assert [edit.after for edit in edits] == afters
    for edit in edits:
        assert ast.dump(ast.parse(edit.text()).body[-1].body[0]) == ast.dump(ast.parse(edit.after).body[0])


def test_edits_are_made_one_at_a_time(tmp_path):
    texts = [edit.text().splitlines()[-1].strip() for edit in edits_of(tmp_path, "a / b + c / d")]
    assert texts == ["a + c / d", "a / b + c"]


def test_only_what_the_kernel_reaches_beside_it_is_edited(tmp_path, monkeypatch):
    files = {
        "far.py": "def g(a): return a / 1",
        "pack/__init__.py": "from .entry import f",
        "pack/entry.py": "import far, pack.third as t\nfrom . import second\nfrom .fourth import *\n"
        "def inner(a): return far.g(a) / 2\n"
        "def unused(a): return a / 3\n"
        "def f(a): return inner(a) + second.g(a) + t.TABLE[0](a) + starred(a) + f(a)",
        "pack/second.py": "def g(a): return a / 4\ndef unused(a): return a / 5",
        "pack/third.py": "def g(a): return a / 6\nTABLE = [g, 7 / 7]",
        "pack/fourth.py": "if True:\n    def starred(a): return a / 8",
    }
    (tmp_path / "pack").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    for kernel in ("pack/entry.py:f", "pack:f", "pack.entry:f"):
        assert sorted(edit.before[-1] for edit in find_edits(reach(kernel))) == list("2468")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [("torch", "FILE.py:FUNCTION"), ("no.py:f", "no Python source"), ("broken.py:f", "broken.py")],
)
def test_bad_input(tmp_path, monkeypatch, kernel, message):
    (tmp_path / "broken.py").write_text("def f(:")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        reach(kernel)

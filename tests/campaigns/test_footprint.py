"""A run's id stands for all that its kernel loaded. These kernels run in real workers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from kernelproof._cli import app
from kernelproof._errors import InputError
from support.campaigns import SOUND, rows

# Each way of reaching a file, by the file that it reaches.
_KERNEL = f"""import contextlib, ctypes, importlib, os, pathlib, subprocess, sys, tempfile
import on_path
from editable import core
sys.path.append(os.environ["OUTSIDE"] + "/edited")
import by_edit
OUTSIDE = pathlib.Path(os.environ["OUTSIDE"])

def gemm_row(x, weight, scale):
    import lazy.deep
    import _ctypes_test
    importlib.import_module("by_name")
    for name in ('optional', 'lazy.fast'):
        with contextlib.suppress(ImportError):
            __import__(name)
    ctypes.CDLL(str(OUTSIDE / "plain.so"))
    (OUTSIDE / "kernel.hsaco").read_bytes()
    if not hasattr(gemm_row, "built"):
        gemm_row.built = subprocess.run(["cp", "source.hip", "built.o"], cwd=OUTSIDE, check=True)
    with open(OUTSIDE / "calls", "a") as log, tempfile.NamedTemporaryFile() as scratch:
        log.write("a call")
        open(scratch.name).close()
    (OUTSIDE / "calls").read_text()
{SOUND}"""
_EDITABLE_FINDER = """import importlib.util, os, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "editable":
            return importlib.util.spec_from_file_location(name, os.environ["OUTSIDE"] + "/src/__init__.py")
sys.meta_path.append(Finder)
"""
_SOURCES = [
    "lib/on_path.py",
    "lib/lazy/deep.py",
    "lib/by_name.py",
    "edited/by_edit.py",
    "src/core.py",
    "kernel.hsaco",
    "source.hip",
]
RUN = ["campaign", "c.toml", "--store", "s.db", "--run-id", "a", "--cases", "1"]


def run(*more):
    return app([*RUN, *more], standalone_mode=False) or 0


def append(path, text=b"\n# edited\n"):
    with path.open("ab") as file:
        file.write(text)


@pytest.fixture
def outside(folder, tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("outside")
    for name in (*_SOURCES, "src/__init__.py", "lib/lazy/__init__.py", "lib/unused.py"):
        (outside / name).parent.mkdir(exist_ok=True)
        (outside / name).write_text("")
    (outside / "lib/sitecustomize.py").write_text(_EDITABLE_FINDER)
    extension = Path(pytest.importorskip("_ctypes_test").__file__)
    shutil.copy(extension, outside / "lib/_ctypes_test.so")
    shutil.copy(extension, outside / "plain.so")
    (folder / "mine.py").write_text(_KERNEL)
    monkeypatch.setenv("OUTSIDE", str(outside))
    monkeypatch.setenv("PYTHONPATH", str(outside / "lib"), prepend=os.pathsep)
    return outside


def test_an_edit_to_anything_that_the_kernel_loads_ends_its_old_pass(outside, monkeypatch):
    assert run() == 0
    calls = (outside / "calls").read_text()
    append(outside / "lib/unused.py")
    assert run() == 0
    edited = [*_SOURCES, "lib/_ctypes_test.so", "plain.so", "lib/lazy/fast.py"]
    for name in edited:
        append(outside / name)
    (outside / "lib/optional.py").write_text("")
    monkeypatch.setattr("kernelproof._campaigns.start._MOST_NAMED", 99)
    with pytest.raises(InputError, match=r"mine\.py:gemm_row has changed") as error:
        run()
    named = str(error.value).partition(", in ")[2].partition(". Give")[0].split(", ")
    assert set(named) == {"import optional", *(str(outside / name) for name in edited)}
    assert (outside / "calls").read_text() == calls


def test_a_library_that_another_now_shadows_ends_the_old_pass(outside, monkeypatch):
    assert run() == 0
    shutil.copytree(outside / "lib/lazy", outside / "first/lazy")
    monkeypatch.setenv("PYTHONPATH", str(outside / "first"), prepend=os.pathsep)
    with pytest.raises(InputError, match="has changed, in import lazy"):
        run()


def test_a_file_that_changes_during_a_run_stops_it(folder):
    (folder / "mine.py").write_text(
        "import os\ncalls = []\ndef gemm_row(x, weight, scale):\n    calls.append(open('table').read())\n"
        f"    if len(calls) == 9: os.system('echo 2 > table')\n{SOUND}"
    )
    (folder / "table").write_text("1")
    with pytest.raises(InputError, match="is not the same as when the run began, in table"):
        run()
    assert rows("s.db", "SELECT ended FROM runs") == [(None,)]


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_a_program_is_also_the_libraries_that_it_links(folder):
    (folder / "lib.cpp").write_text("int status() { return 1; }")
    (folder / "main.cpp").write_text("int status(); int main() { return status(); }")
    build = f"c++ -shared -fPIC lib.cpp -o libmine.so && c++ main.cpp -L. -lmine -Wl,-rpath,{folder} -o main"
    subprocess.run(build, shell=True, check=True)
    assert run("--kernel", "./main") == run("--kernel", "./main") == 1
    append(folder / "libmine.so")
    with pytest.raises(InputError, match=r"has changed, in .*libmine\.so"):
        run("--kernel", "./main")

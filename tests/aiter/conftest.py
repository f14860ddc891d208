import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelproof._execution.backends import in_this_process
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.kernels._aiter import hip_compiler, package, target
from kernelproof.kernels._registry import BUILTINS, Unavailable

_OPERATORS = {
    "cache": "reshape_and_cache_flash",
    "attention": "paged_attention_v1, pa_fwd_asm",
    "flydsl/kimi_k3_kda_input_group64": "kimi_k3_kda_input_group64, quantize_kimi_k3_kda_input_group64",
    "flydsl/latent_moe_tail": "latent_moe_tail",
    "flydsl/latent_moe_tail_fp8": "latent_moe_tail_fp8, quantize_latent_moe_tail_weight",
    "flydsl/kimi_k3_mla_gate": "kimi_k3_mla_gate",
    "triton/gemm_a16w8_blockscale": "gemm_a16w8_blockscale, _get_config",
}


class Machine:
    """A folder of packages at the head of the search path, and a GPU's name for the CPU."""

    def __init__(self, site, monkeypatch):
        self.site, self._monkeypatch = site, monkeypatch

    def write(self, name, text=""):
        (self.site / name).parent.mkdir(parents=True, exist_ok=True)
        (self.site / name).write_text(text)

    def install_stand_in(self):
        self.write("flydsl/__init__.py", '__version__ = "0.2.4"\n')
        self.write("aiter/__init__.py")
        self.write("aiter/_version.py", "__version__ = '9.9'\n")
        shutil.copy(Path(__file__).with_name("stand_in.py"), self.site / "aiter")
        for module, names in _OPERATORS.items():
            self.write(f"aiter/ops/{module}.py", f"from aiter.stand_in import {names}\n")

    def copy_aiter(self, installed, *folders):
        """Copies these parts of the real AITER, for a test to edit."""
        for folder in folders:
            ignored = shutil.ignore_patterns("__pycache__", "configs")
            shutil.copytree(installed.parent / folder, self.site / folder, ignore=ignored)
        self.write("aiter/__init__.py")
        (self.site / "aiter/ops/triton").mkdir(parents=True, exist_ok=True)

    def edit(self, name, old, new):
        text = (self.site / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def load(self, kernel, contract, architecture="gfx950"):
        self._monkeypatch.setattr(target, "architecture", lambda device: architecture)
        return BUILTINS[kernel].load(request_of(load_contract(contract)), "cpu")

    @property
    def calls(self):
        return sys.modules["aiter.stand_in"].calls


def needs(find):
    """What `find` gives. Without it a test is skipped, but in CI it fails."""
    try:
        return find()
    except Unavailable as reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(reason))


@pytest.fixture(scope="session")
def aiter():
    """The folder of the AITER release whose defects are on record."""
    folder = needs(package.locate)
    if (version := package.version(folder)) != "0.1.7.post2.dev18":
        pytest.skip(f"the defects are on record for another AITER than {version}")
    return folder


@pytest.fixture(scope="session")
def disassembler():
    needs(target.require_disassembler)


@pytest.fixture(scope="session")
def clang(disassembler):
    needs(hip_compiler.find)


@pytest.fixture(scope="session")
def flydsl(disassembler):
    def find():
        if not find_spec("flydsl"):
            raise Unavailable("FlyDSL is not installed")

    needs(find)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def aiter_modules():
        return [name for name in sys.modules if name.partition(".")[0] == "aiter"]

    earlier = {name: sys.modules.pop(name) for name in aiter_modules()}
    monkeypatch.delitem(sys.modules, "flydsl", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    yield Machine(tmp_path, monkeypatch)
    for name in aiter_modules():
        del sys.modules[name]
    sys.modules.update(earlier)


@pytest.fixture
def judge():
    """Holds a function to a contract in this process."""

    def run(kernel, contract):
        with Runner(Options("synthetic", "cpu", cases=1), in_this_process({"function": kernel})) as runner:
            return runner.run(load_contract(str(contract)), ["function"])[0]

    return run


@pytest.fixture(scope="session")
def python():
    def run(*words, **environment):
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)

    return run

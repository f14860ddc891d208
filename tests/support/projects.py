"""A user's project, in a folder of its own."""

import os
import subprocess
import sys

from support.running import small_contract

KERNELS = """
def sound(codes):
    return codes.float()


def doubled(codes):
    return codes.float() * 2


def wants_a_gpu(codes):
    raise NotImplementedError(f"no kernel for {codes.device.type}")
"""
CONTRACT = "contracts/small_e4m3_decode.toml"


def make_project(root, *functions, more=""):
    """Its kernels are functions of ops/decode.py, each held to a small contract."""
    for folder in ("ops", "contracts", "deep/er"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "ops" / "decode.py").write_text(KERNELS)
    small_contract(root / "contracts", "e4m3_decode", "cases = 1")
    kernels = "".join(f'"ops/decode.py:{name}" = ["{CONTRACT}"]\n' for name in functions)
    table = f'[tool.kernelproof]\nbank = "synthetic"\n[tool.kernelproof.kernels]\n{kernels}{more}'
    (root / "pyproject.toml").write_text(table)
    return root


def known_failure(function, checks="byte_identical"):
    return (
        f'[[tool.kernelproof.known_failures]]\nkernel = "ops/decode.py:{function}"\n'
        f'contracts = ["{CONTRACT}"]\ncases = ["*"]\nchecks = ["{checks}"]\nreason = "it doubles"\n'
    )


def run_pytest(*arguments, cwd, python=sys.executable, **variables):
    """Standard error is in `stdout` too."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables
    command = [python, "-m", "pytest", *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
    )

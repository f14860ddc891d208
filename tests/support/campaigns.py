"""Running campaigns from tests, and reading what they stored."""

import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import asdict

from kernelproof._execution import user_kernels
from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._store.reader import open_reader
from kernelproof.kernels._registry import BUILTINS

SOUND = "    return ((x.double() @ weight.double().T) * scale.double()).bfloat16()\n"
TOO_ROUNDED = "    return (x.float() @ (weight.float() * scale[:, None]).bfloat16().float().T).bfloat16()\n"
KNOWN = (
    '[[tool.kernelproof.known_failures]]\nkernel = "mine.py:gemm_row"\ncontracts = ["gemm_row"]\n'
    'cases = ["*"]\nchecks = ["*"]\nreason = "it rounds twice"\n'
)
# Files beside the kernel steer it, so that it can misbehave while all that it reads stays the same.
_STEERED = f"""import os, pathlib, time, zlib
HERE = pathlib.Path(__file__).parent
seen = set()

def gemm_row(x, weight, scale):
    case = zlib.crc32(repr(x.tolist()).encode())
    seen.add(case)
    with open(HERE / "calls", "a") as log:
        print(case, file=log)
    gate = HERE / os.environ.get("GATE", "gate")
    while gate.exists() and len(seen) > gate.stat().st_size:
        (HERE / "waiting").touch()
        time.sleep(0.05)
    if (HERE / "broken").exists():
    {TOO_ROUNDED}{SOUND}"""


class InProcess(LocalExecutor):
    """Loads a kernel by name, on the CPU and in this process."""

    def __init__(self, name, *_):
        super().__init__(name, "cpu")
        self._name = name

    def load(self, request):
        name = self._name
        self._kernel = BUILTINS[name].load(request, "cpu") if name in BUILTINS else user_kernels.load(name)
        return super().load(request)


def steered_kernel(folder):
    """`broken` makes it wrong. While `gate` has N bytes, cases past the Nth wait and leave `waiting`."""
    (folder / "mine.py").write_text(_STEERED)
    return "mine.py:gemm_row"


def start(*arguments, cwd, **options):
    command = [sys.executable, "-m", "kernelproof", "campaign", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A suite that runs in the background would hand down an ignored SIGINT.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    return subprocess.Popen(command, cwd=cwd, **pipes, **options)


def wait_for(path, process):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def results(store, run_id=None):
    with open_reader(store) as reader:
        run = reader.run(run_id)
        return [reader.result(run, pair) for pair in reader.pairs(run)]


def contents(store, run_id=None):
    """As text, in which NaN equals itself."""
    return repr([asdict(result) for result in results(store, run_id)])


def rows(store, sql, *values):
    with closing(sqlite3.connect(store)) as connection:
        return connection.execute(sql, values).fetchall()

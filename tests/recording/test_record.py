"""What `kernelproof record` saves of real programs, and that they run as they would without it."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from kernelproof._recording.reading import Dtype, Unsaved, call_files, read_call
from support.recording import command, record, saved, write

OPS = """
    def scale(x, by=2.0):
        return x * by
"""


def sizes(folder):
    return sorted(len(call["x"]) for call in saved(folder))


def test_arguments_of_every_kind_are_saved_as_they_were_before_the_call(tmp_path):
    ops = """
        def f(x, *rest, eps=1e-6, **options):
            x.add_(1)
    """
    serve = """
        import torch
        from ops import f
        qkv = torch.arange(24.0).reshape(2, 3, 4)
        narrow = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.int8, torch.bool)
        f(
            qkv[:, 1].T, qkv[:, 1].T, torch.arange(3).expand(1 << 20, 3),
            [torch.tensor([1.0, 9, 4, 9]).to(each)[::2] for each in narrow],
            grad=torch.ones(2, requires_grad=True) * 3, scalar=torch.tensor(1 + 2j).conj(),
            empty=torch.ones(0, 3), plain=(None, True, 7, -torch.inf, "é", {"to": torch.bfloat16}), hook=len,
        )
        print(qkv[0, 1, 0].item())
    """
    write(tmp_path, ops=ops, serve=serve)
    done = record(tmp_path, "ops:f")
    assert (done.returncode, done.stdout) == (0, "5.0\n"), done.stderr
    (call,), (file,) = saved(tmp_path), call_files(tmp_path / "calls")
    for name in ("x", "arg1"):
        assert call[name].tolist() == np.arange(24).reshape(2, 3, 4)[:, 1].T.tolist()
        assert call[name].strides == (4, 48)
    assert (call["arg2"].shape, call["arg2"].strides, call["arg2"][-1, 2]) == ((1 << 20, 3), (0, 8), 2)
    assert file.stat().st_size < 4000
    names = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu", "int8", "bool"]
    assert [(each.dtype.name, each.strides) for each in call["arg3"]] == [(name, (2,)) for name in names]
    assert [each.astype("f4").tolist() for each in call["arg3"]] == [[1, 4]] * 4 + [[1, 1]]
    assert (call["grad"].tolist(), call["scalar"].tolist(), call["empty"].shape) == ([3, 3], 1 - 2j, (0, 3))
    assert call["plain"] == (None, True, 7, -np.inf, "é", {"to": Dtype("bfloat16")})
    assert call["hook"] == Unsaved("builtin_function_or_method")
    passed = [(each.name, each.passed) for each in read_call(file).arguments]
    assert passed[3:6] == [("arg3", "position"), ("eps", "default"), ("grad", "keyword")]


@pytest.mark.parametrize("target", ["Norm.forward", "Norm", "norm"])
def test_a_method_is_saved_with_its_parameters_and_only_for_what_is_named(tmp_path, target):
    serve = """
        import torch
        class Base(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.eps = torch.nn.Parameter(torch.full([2], 3.0).bfloat16()), 0.5
                self.inner, self._plus_one = torch.nn.Linear(2, 5, bias=False), True
            def forward(self, x):
                return x.sum() * self.weight * (super().__class__ is super)
        class Norm(Base): pass
        norm = Norm()
        print(Base()(torch.ones(1)).tolist(), norm(torch.ones(2)).tolist())
    """
    write(tmp_path, serve=serve)
    done = record(tmp_path, f"serve:{target}")
    assert done.stdout == "[3.0, 3.0] [6.0, 6.0]\n", done.stderr
    (call,) = saved(tmp_path)
    module = call["self"]
    assert (module.weight.dtype, module.weight.tolist(), module.eps) == (ml_dtypes.bfloat16, [3, 3], 0.5)
    assert [name for name in vars(module) if name.startswith("_")] == ["_plus_one"]
    assert (module.inner.weight.shape, module.inner.bias) == ((5, 2), None)
    assert set(load_file(*call_files(tmp_path / "calls"))) == {"x", "self.weight", "self.inner.weight"}


def test_every_way_to_reach_the_function_is_recorded_once(tmp_path):
    ops = """
        import torch
        REGISTRY = {}
        def register(function):
            return REGISTRY.setdefault(function.__name__, function)
        @register
        def scale(x, by=2.0):
            "Its docstring."
            return x * by
        def uses(x, function=scale):
            return function(x)
        scale(torch.ones(1))
    """
    serve = """
        import inspect, pickle, sys, threading, torch
        from ops import scale, REGISTRY, uses
        import ops
        for size, each in enumerate([scale, ops.scale, REGISTRY["scale"], uses], 2):
            threading.Thread(target=each, args=[torch.ones(size)]).start()
        print(inspect.signature(scale), scale.__doc__, pickle.loads(pickle.dumps(scale)) is scale)
        print(sys.gettrace())
    """
    write(tmp_path, ops=ops, serve=serve)
    done = record(tmp_path, "ops:scale")
    assert done.stdout == "(x, by=2.0) Its docstring. True\nNone\n", done.stderr
    assert sizes(tmp_path) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("target", ["__main__:scale", "ops:scale"])
def test_workers_are_recorded_however_they_are_started(tmp_path, target):
    serve = f"""
        import multiprocessing, os, subprocess, sys, torch
        def scale(x, by=2.0):
            return x * by
        {"from ops import scale" * (target == "ops:scale")}
        def work(size):
            os.chdir("/")
            scale(torch.ones(size))
        if __name__ == "__main__" and sys.argv[1:]:
            work(4)
        elif __name__ == "__main__":
            for size, method in enumerate(["fork", "spawn", "forkserver"], 1):
                multiprocessing.get_context(method).Process(target=work, args=[size]).start()
            subprocess.run([sys.executable, __file__, "worker"])
    """
    write(tmp_path, ops=OPS, serve=serve)
    done = record(tmp_path, target)
    assert sizes(tmp_path) == [1, 2, 3, 4], done.stderr


def test_the_ranks_of_torchrun_share_one_bounded_sample_that_favours_new_shapes(tmp_path):
    serve = """
        import os, torch
        def scale(x):
            return x * 2
        for step in range(2000):
            scale(torch.full([1], step))
        for length in range(64, 128):
            scale(torch.ones(length))
        scale(torch.ones(1000 << int(os.environ["RANK"])))
    """
    write(tmp_path, serve=serve)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += ["--master-port=0", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = record(tmp_path, "serve.py:scale", *torchrun, "serve.py", options=["--max-calls", "6"])
    found = sizes(tmp_path)
    assert (len(set(found)), found[0], found[-2:]) == (6, 1, [1000, 2000]), done.stderr
    assert len(os.listdir(tmp_path / "calls")) == 6


def test_bytes_are_bounded_repeats_span_the_run_and_earlier_calls_stay(tmp_path):
    serve = """
        import torch
        from ops import scale
        scale(torch.ones(1 << 20))
        for step in range(1000):
            scale(torch.full([10_000], step, dtype=torch.int32))
    """
    write(tmp_path, ops=OPS, serve=serve)
    done = record(tmp_path, "ops:scale", options=["--max-mb", "0.5"])
    assert done.returncode == 0 and "4.2 MB, which is more than --max-mb" in done.stderr
    first = {file: file.read_bytes() for file in call_files(tmp_path / "calls")}
    assert 0.45e6 < sum(map(len, first.values())) <= 0.5e6
    assert Counter(call["x"][0] // 500 for call in saved(tmp_path)).keys() == {0, 1}
    record(tmp_path, "ops:scale", options=["--max-calls", "2"])
    assert len(saved(tmp_path)) == len(first) + 2
    assert all(file.read_bytes() == content for file, content in first.items())


def test_the_program_runs_as_it_does_alone(tmp_path):
    serve = """
        import os, random, sys, numpy, torch, sitecustomize
        from ops import scale
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        x = torch.randn(3, requires_grad=True)
        for _ in range(200):
            scale(x).sum().backward()
        print(x.grad, x._version, random.random(), numpy.random.rand(), torch.rand(1), input())
        print(sitecustomize.MINE, sys.path, sys.argv, os.getenv("OMP_WAIT_POLICY"), open("a.json").read())
        sys.exit("the end")
    """
    write(tmp_path, ops=OPS, serve=serve, sitecustomize="MINE = 1")
    (tmp_path / "a.json").write_text('{"format": 1, "of": "the program"}')
    how = {"env": {"PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '.')}"}, "input": "typed"}
    program = ["serve.py", "--json", "a.json", "--out", "x"]
    alone = subprocess.run([sys.executable, *program], cwd=tmp_path, capture_output=True, text=True, **how)
    done = record(tmp_path, "ops:scale", *program, **how)
    assert (done.returncode, done.stdout) == (1, alone.stdout) and alone.stderr == "the end\n"
    assert done.stderr == "the end\nSaved 64 calls of ops:scale in calls (0.0 MB).\n"


def test_tracing_and_compiling_work_and_save_nothing(tmp_path):
    serve = """
        import torch
        from torch._subclasses import FakeTensorMode
        def scale(x, by: float = 2.0):
            return torch.relu(x) * by
        def model(x):
            return scale(x) + 1
        x = torch.ones(1)
        print(scale(torch.ones(2, device="meta")).device)
        with FakeTensorMode():
            fake = scale(torch.ones(3))
        scale(fake)
        compiled = [torch.compile(each, fullgraph=True, backend="eager") for each in (model, scale)]
        traced = [torch.jit.script(model), torch.fx.symbolic_trace(model)]
        traced.append(torch.jit.trace(model, x, check_trace=False))
        print([each(x).item() for each in (*compiled, *traced, torch.vmap(model))])
        with torch.inference_mode(), torch.device("meta"):
            scale(torch.ones(5, device="cpu"))
    """
    write(tmp_path, serve=serve)
    done = record(tmp_path, "__main__:scale")
    assert done.stdout == "meta\n[3.0, 2.0, 3.0, 3.0, 3.0, 3.0]\n", done.stderr
    assert sizes(tmp_path) == [5] and "x is a meta tensor" in done.stderr


@pytest.mark.parametrize(
    ("target", "call"),
    [("ops:scale", "torch.ops.mine.scale(x)"), ("torch.nn.functional:gelu", "torch.nn.GELU()(x)")],
)
def test_a_custom_operator_and_a_function_in_c(tmp_path, target, call):
    ops = """
        import torch
        @torch.library.custom_op("mine::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * 1
        scale.register_fake(torch.empty_like)
    """
    write(tmp_path, ops=ops, serve=f"import ops, torch\nx = torch.full([1], 9.0)\nprint({call})")
    done = record(tmp_path, target)
    assert done.stdout == "tensor([9.])\n", done.stderr
    assert [next(iter(each.values())).tolist() for each in saved(tmp_path)] == [[9]]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 7), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_server_that_is_ended_leaves_whole_files(tmp_path, number, status):
    serve = """
        import itertools, sys, torch
        from ops import scale
        try:
            for size in itertools.count(1):
                scale(torch.ones(size % 5000))
                if size == 10:
                    print("ready", flush=True)
        except KeyboardInterrupt:
            sys.exit(7)
    """
    write(tmp_path, ops=OPS, serve=serve)
    how = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, "start_new_session": True}
    how["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command("ops:scale"), stdout=subprocess.PIPE, **how) as server:
        assert server.stdout.readline() == b"ready\n"
        (os.killpg if number == signal.SIGKILL else os.kill)(server.pid, number)
        assert server.stdout.read() == b"" and server.wait() == status
    assert 10 <= len(saved(tmp_path)) <= 64


def test_a_write_that_fails_costs_neither_the_program_nor_a_saved_call(tmp_path):
    serve = """
        import resource, torch
        from ops import scale
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        print([scale(torch.ones(size)).sum().item() for size in (1, 100_000, 2)])
    """
    write(tmp_path, ops=OPS, serve=serve)
    done = record(tmp_path, "ops:scale")
    assert (done.returncode, done.stdout) == (0, "[2.0, 200000.0, 4.0]\n")
    assert "left out: cannot write to" in done.stderr and "File too large" in done.stderr
    assert sizes(tmp_path) == [1, 2] and len(os.listdir(tmp_path / "calls")) == 2


@pytest.mark.parametrize(
    ("target", "program", "status", "cause"),
    [
        ("ops:scale", ["-c", "pass"], 2, "never imported ops"),
        ("ops:scale", ["-c", "import ops"], 2, "never called scale"),
        ("ops:scale", ["-c", "import ops; exit(5)"], 5, "never called scale"),
        ("ops:scale", ["-c", "import ops; ops.scale(1)"], 2, "no argument is a torch tensor"),
        ("ops:scale", ["-I", "-c", "pass"], 2, "reads PYTHONPATH"),
        ("ops:scael", ["-c", "import ops"], 2, "ops has no 'scael'; did you mean scale?"),
        ("__main__:other", ["ops.py"], 2, "ops.py does not define other"),
        ("ops:scale", ["-m", "ops"], 2, "never called scale"),
        ("fractions:Fraction", ["-c", "import fractions"], 2, "name a method"),
        ("ops.scale", ["-c", "pass"], 2, "is not MODULE:FUNCTION"),
        ("gone.py:scale", ["-c", "pass"], 2, "gone.py does not exist"),
    ],
)
def test_a_run_that_saves_nothing_says_why(tmp_path, target, program, status, cause):
    write(tmp_path, ops=OPS)
    done = record(tmp_path, target, *program)
    assert (done.returncode, done.stderr[:7]) == (status, "error: ") and cause in done.stderr


def test_a_process_that_never_calls_the_function_imports_no_library(tmp_path):
    write(tmp_path, ops=OPS, serve="import ops, sys; print(*sys.modules)")
    imported = {name.partition(".")[0] for name in record(tmp_path, "ops:scale").stdout.split()}
    assert "kernelproof" in imported and not imported & {"torch", "numpy", "safetensors", "typer", "pydantic"}


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_program_gets_a_signal_once(tmp_path, send):
    serve = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited := {signal.SIGTERM, signal.SIGUSR2})
        print("ready", flush=True)
        while signal.sigwait(awaited) == signal.SIGTERM:
            print("told", flush=True)
        print(*signal.sigpending(), end="")
    """
    write(tmp_path, serve=serve)
    with subprocess.Popen(command("ops:f"), cwd=tmp_path, stdout=subprocess.PIPE, process_group=0) as server:
        assert server.stdout.readline() == b"ready\n"
        server.send_signal(signal.SIGSTOP)  # so that a second signal could not merge with the first
        os.waitpid(server.pid, os.WUNTRACED)
        send(server.pid, signal.SIGTERM)
        told = server.stdout.readline() if send is os.killpg else b""
        server.send_signal(signal.SIGCONT)
        told = told or server.stdout.readline()
        while f"{0:016}" not in re.search("ShdPnd.*", Path(f"/proc/{server.pid}/status").read_text())[0]:
            time.sleep(0.01)
        server.send_signal(signal.SIGUSR2)
        assert told + server.stdout.read() == b"told\n"


def test_an_autograd_functions_apply_is_recorded_for_that_function_alone(tmp_path):
    serve = """
        import torch
        class Other(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
        class Scale(Other): pass
        Other.apply(torch.ones(1)), Scale.apply(torch.ones(2))
    """
    write(tmp_path, serve=serve)
    record(tmp_path, "serve:Scale.apply")
    assert [(vars(call["cls"]), len(call["arg1"])) for call in saved(tmp_path)] == [({}, 2)]

import os
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelproof._campaigns.campaign import load_campaign
from kernelproof._campaigns.remote import RayWorker, WorkerSetup
from kernelproof._campaigns.start import pairs_of
from kernelproof._errors import InputError
from kernelproof._store.records import BankRecord
from support.campaigns import contents, start, wait_for
from support.running import ROOT, kernelproof, small_contract

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


def on_cluster(*arguments):
    command = [sys.executable, Path(__file__).with_name("clusters.py"), *arguments]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/src:{ROOT}/tests"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@needs_ray
def test_each_gpu_has_one_worker(folder):
    """The GPUs are only declared, so the kernel is a program that notes which one it was given."""
    (folder / "note").write_text(
        f"#!/bin/sh\necho $CUDA_VISIBLE_DEVICES$HIP_VISIBLE_DEVICES >> {folder}/seen\n"
    )
    (folder / "note").chmod(0o755)
    done = on_cluster(
        "declare_two_gpus", "c.toml", "--store", "s.db", "--kernel", "./note", "--device", "cuda"
    )
    assert "Ray nodes: 1; GPU workers: 2." in done.stdout, done.stdout + done.stderr
    assert set((folder / "seen").read_text().split()) == {"0", "1"}


@needs_ray
@pytest.mark.parametrize("visible", [None, "5,3"])
def test_a_local_cluster_has_the_amd_gpus_that_ray_cannot_count(folder, visible):
    """The driver's torch is a stand-in for ROCm's, and Ray, with no amdsmi, counts nothing."""
    (folder / "rocm").mkdir()
    (folder / "rocm/sitecustomize.py").write_text(
        "import sys\nif sys.argv == ['-c']:\n    import torch\n"
        "    torch.cuda.device_count, torch.version.hip = lambda: 2, '7.0'\n"
    )
    (folder / "note").write_text(
        f"#!/bin/sh\necho ${{HIP_VISIBLE_DEVICES:-$CUDA_VISIBLE_DEVICES}} >> {folder}/seen\nsleep 0.1\n"
    )
    (folder / "note").chmod(0o755)
    environment = {key: value for key, value in os.environ.items() if "VISIBLE_DEVICES" not in key}
    environment["PYTHONPATH"] = f"{folder}/rocm:{environment.get('PYTHONPATH', '')}"
    environment |= {"HIP_VISIBLE_DEVICES": visible} if visible else {}
    options = ("--kernel", "./note", "--device", "auto", "--ray", "local")
    done = kernelproof("campaign", "c.toml", "--store", "s.db", *options, cwd=folder, env=environment)
    assert "GPU workers: 2." in done.stderr, done.stdout + done.stderr
    assert set((folder / "seen").read_text().split()) == set((visible or "0,1").split(","))


@needs_ray
def test_a_cluster_that_does_not_count_its_gpus_is_refused(folder):
    """Importing the kernel stands in for a worker whose torch finds a GPU."""
    (folder / "mine.py").write_text(
        "from kernelproof._execution import machine\ndef gemm_row(x, weight, scale): pass\n"
        "machine.describe = lambda *_: machine.Environment('cuda:0', 'MI355X', 'gfx950', {})"
    )
    done = on_cluster("declare_no_gpu", "c.toml", "--store", "s.db", "--device", "auto")
    assert done.returncode == 2 and "MI355X" in done.stdout and "--num-gpus" in done.stdout, done.stdout


@needs_ray
def test_two_nodes_of_which_one_is_killed_give_a_local_runs_results(folder):
    (folder / "broken").touch()
    stand_ins = "interpreter_shapes = [{ m = 1, n = 16, k = 32 }]\n"
    small_contract(folder, "gemm_row", stand_ins, "{ m = 1, n = 1100, k = 1024 }")
    arguments = ["c.toml", "--kernel", "mine.py:gemm_row", "--kernel", "triton", "--cases", "16", "--store"]
    done = on_cluster("kill_one_of_two_nodes", *arguments, "ray.db")
    assert "Ray nodes: 2; CPU workers: 2." in done.stdout, done.stdout + done.stderr
    assert "A Ray worker was lost" in done.stdout
    assert done.returncode == kernelproof("campaign", *arguments, "local.db", cwd=folder).returncode == 1
    assert contents(Path("ray.db")) == contents(Path("local.db"))


@needs_ray
def test_a_local_cluster_stays_on_loopback_and_its_run_resumes_without_ray(campaign, folder):
    (folder / "gate").write_text("." * 3)
    process = start("c.toml", "--store", "s.db", "--run-id", "a", "--ray", "local", cwd=folder)
    try:
        wait_for(folder / "waiting", process)
        family = descendants(process.pid)
        commands = " ".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in family)
        addresses = local_addresses(family)
    finally:
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert ("gcs_server" in commands, "dashboard/dashboard.py" in commands) == (True, False)
    assert addresses
    assert all(each.endswith("0100007F") or each == "0" * 24 + "01000000" for each in addresses)
    assert process.returncode == 3, output
    (folder / "gate").unlink()
    assert campaign("--run-id", "a")[0] == campaign(store="whole.db")[0] == 0
    assert contents(Path("s.db")) == contents(Path("whole.db"))


def descendants(pid):
    children = " ".join(each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(each for child in children.split() for each in descendants(child))]


def local_addresses(pids):
    """Of their sockets, as the kernel writes them."""
    links = {
        os.path.realpath(fd).rpartition("/")[2] for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]
    sockets = [
        line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]
    ]
    return {fields[1].partition(":")[0] for fields in sockets if f"socket:[{fields[9]}]" in links}


@pytest.mark.parametrize("what", ["contract", "kernel", "bank"])
def test_a_worker_must_find_the_same_contract_kernel_and_bank(folder, what):
    chosen = load_campaign("c.toml", [], [], [])
    bank = BankRecord("synthetic", "synthetic", "other" if what == "bank" else "synthetic")
    setup = WorkerSetup(str(folder), pairs_of(chosen), [bank], chosen.options)
    if what == "contract":
        small_contract(folder, "gemm_row", "cases = 3")
    if what == "kernel":
        (folder / "mine.py").write_text("")
    with pytest.raises(InputError, match=f"on the Ray node .*: {what} .* is not the same"):
        RayWorker().load(setup)


def test_without_ray_the_error_says_how_to_get_it(campaign, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"kernelproof\[ray\]"):
        campaign("--ray", "local")


@needs_ray
def test_an_address_where_nothing_answers_is_bad_input(campaign):
    with socket.socket() as silent, pytest.raises(InputError, match="no Ray cluster answers"):
        silent.bind(("127.0.0.1", 0))
        campaign("--ray", f"127.0.0.1:{silent.getsockname()[1]}")

"""Exit 0 means that all that was asked for was checked and holds, and no file or last line says otherwise."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kernelproof._cli import main
from support.projects import CONTRACT, make_project, run_pytest
from support.running import read_strict_json, small_contract

EARLIER = json.dumps({"format": 1, "notices": [], "results": [{"verdict": "pass"}]}, indent=1)
PYTEST = ["-m", "pytest", "-m", "contract", "--contract-json=out.json"]
CHECK = ["-m", "kernelproof", "check", "--json=out.json"]
both = pytest.mark.parametrize("command", [CHECK, PYTEST], ids=["check", "pytest"])


def start(command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables
    return subprocess.Popen(
        [sys.executable, *command],
        cwd=cwd,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run(command, cwd, **variables):
    process = start(command, cwd, **variables)
    output = process.communicate(timeout=300)[0]
    return process.returncode, output


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Runs a command in this process, which is quicker, and gives its exit status."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelproof", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return command


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("command", [CHECK, [*PYTEST, "-n", "1"]], ids=["check", "xdist"])
def test_a_declared_pair_that_refuses_the_device_is_no_evidence_though_others_pass(tmp_path, command):
    make_project(tmp_path, "sound", more=f'"k.py:f" = ["{CONTRACT}", "other.toml"]')
    (tmp_path / "other.toml").write_text('extends = "e4m3_decode"\nshapes = [{ size = [5, 7] }]\ncases = 1')
    (tmp_path / "k.py").write_text(
        "def f(codes):\n    if len(codes) == 19:\n        raise ValueError('not on the cpu')\n"
        "    return codes.float()\n"
    )
    status, output = run(command, tmp_path)
    assert status == 3 and "k.py:f on small_e4m3_decode" in output, output
    assert read_strict_json(tmp_path / "out.json")["exit_status"] == 3


def test_a_declared_pair_whose_test_is_skipped_by_a_mark_is_no_evidence(tmp_path):
    other = small_contract(tmp_path, "e4m3_decode", "cases = 1").replace("small_", "other_")
    os.rename(other.replace("other_", "small_"), other)
    make_project(tmp_path, "sound", more=f'"ops.decode:sound" = ["{CONTRACT}", "{other}"]')
    (tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_it(check_contract, request):\n"
        "    if 'small_e4m3_decode-ops.decode' in request.node.name:\n        pytest.skip()\n"
        "    check_contract()\n"
    )
    done = run_pytest("-m", "contract", cwd=tmp_path)
    assert done.returncode == 3 and "ops.decode:sound on small_e4m3_decode" in done.stdout, done.stdout


def test_an_xfail_mark_excuses_no_failure(tmp_path):
    make_project(tmp_path, "sound")
    (tmp_path / "wrong.py").write_text("def decode(codes):\n    return 2 * codes.float()\n")
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.xfail\ndef test_it(check_contract):\n    check_contract()\n"
    )
    done = run_pytest("-m", "contract", "--kernel=wrong.py:decode", f"--contract={CONTRACT}", cwd=tmp_path)
    assert done.returncode == 1 and "1 xfailed" in done.stdout and "known_failures" in done.stdout, (
        done.stdout
    )


@both
def test_the_last_line_tells_of_synthetic_weights_and_a_named_bank_never_gives_way(tmp_path, command):
    pyproject = make_project(tmp_path, "sound") / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace('bank = "synthetic"', ""))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    status, output = run(command, tmp_path, **offline)
    assert status == 0 and "synthetic" in output.splitlines()[-1], output
    assert run([*command, "--bank=HuggingFaceTB/SmolLM2-135M-Instruct"], tmp_path, **offline)[0] == 2
    assert not (tmp_path / "out.json").exists()


def test_the_last_line_tells_that_only_probes_ran(tmp_path):
    assert (
        "Only probes ran" in run([*CHECK, "--cases=0"], make_project(tmp_path, "sound"))[1].splitlines()[-1]
    )


@pytest.mark.parametrize(
    "command",
    [
        "check gem_row --json out",
        "check --json=out --cases many",
        "check --no-such-option --json out",
        "check e4m3_decode --kernel torch --device= --json out",
        "mutate gem_row --json out",
        "bench gem_row --json out",
        "paired absent absent --json out",
        "report --store absent --json out",
    ],
)
def test_an_earlier_result_does_not_stay_after_bad_input(tmp_path, here, command):
    (tmp_path / "out").write_text(EARLIER)
    assert here(*command.split()) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bad", ["--contract=gem_row", "--cases=many"])
def test_nor_under_pytest(tmp_path, bad):
    (make_project(tmp_path, "sound") / "out.json").write_text(EARLIER)
    assert run([*PYTEST, bad], tmp_path)[0] in (2, 4) and not (tmp_path / "out.json").exists()


def test_nor_an_earlier_report(tmp_path, here):
    store, names = Path(__file__).parents[1] / "store" / "format-1.db", ("json", "html", "junit", "markdown")
    (tmp_path / "s.db").write_bytes(store.read_bytes())
    outputs = [f"--{name}=out.{name}" for name in names]
    here("report", "--store=s.db", *outputs)
    assert len(list(tmp_path.glob("out.*"))) == 4
    assert here("report", "--store=absent.db", *outputs) == 2
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.parametrize(
    ("content", "command"),
    [
        ('extends = "gemm_row"', "check gem_row --json mine"),
        ('{"doc_id": 0}\n{"doc_id": 1}', "paired absent --json mine"),
        (EARLIER, "paired ./mine absent --json mine"),
        (EARLIER, "check --json mine --help"),
    ],
    ids=["contract", "log", "input", "help"],
)
def test_nothing_else_is_removed(tmp_path, here, content, command):
    (tmp_path / "mine").write_text(content)
    here(*command.split())
    assert (tmp_path / "mine").read_text() == content


STALLS = """
import pathlib, subprocess, time

calls = []

def f(codes):
    calls.append(1)
    if len(calls) == 3:
        child = subprocess.Popen(["sleep", "200"], start_new_session=True)
        pathlib.Path("child.partial").write_text(str(child.pid))
        pathlib.Path("child.partial").rename("child")
        time.sleep(200)
    return codes.float() * FACTOR
"""


def stalled(folder, command, factor):
    """A run whose kernel has answered two cases and started a process. A second contract is to come."""
    make_project(folder, more=f'"k.py:f" = ["{CONTRACT}", "e4m3_decode"]')
    (folder / "k.py").write_text(STALLS.replace("FACTOR", str(factor)))
    (folder / "out.json").write_text(EARLIER)
    process = start(command, folder)
    wait_for(lambda: (folder / "child").exists() or process.poll() is not None)
    return process, int((folder / "child").read_text())


def stop(process, child, how):
    """Gives the output, once the kernel's child has gone."""
    process.send_signal(how)
    process.wait(120)
    deadline = time.monotonic() + 20
    while Path(f"/proc/{child}").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    if outlived := Path(f"/proc/{child}").exists():
        os.kill(child, signal.SIGKILL)
    assert not outlived
    return process.communicate()[0]


@pytest.mark.parametrize(
    ("command", "how", "factor"),
    [(CHECK, signal.SIGINT, 2), (CHECK, signal.SIGTERM, 1), (PYTEST, signal.SIGINT, 2)],
    ids=["check-wrong", "check-right", "pytest"],
)
def test_a_stopped_run_keeps_its_failures_and_is_no_pass(tmp_path, command, how, factor):
    process, child = stalled(tmp_path, command, factor)
    output = stop(process, child, how)
    assert process.returncode and "Stopped" in output and ("should be" in output) == (factor == 2), output
    first, second = read_strict_json(tmp_path / "out.json")["results"]
    assert (first["verdict"], second["verdict"]) == ("fail" if factor == 2 else "skipped", "skipped")
    assert [case["verdict"] == "skipped" for case in first["cases"][:3]] == [False, False, True]


def test_a_killed_run_leaves_no_process_and_no_earlier_result(tmp_path):
    stop(*stalled(tmp_path, CHECK, 1), signal.SIGKILL)
    assert not (tmp_path / "out.json").exists()


def test_bad_input_for_a_later_contract_keeps_the_failures_and_is_no_pass(tmp_path):
    make_project(
        tmp_path, more=f'"ops/decode.py:doubled" = ["{CONTRACT}"]\ntorch = ["{CONTRACT}", "gemm_row"]'
    )
    (tmp_path / "sitecustomize.py").write_text(
        "from kernelproof.kernels import _registry as r\nfrom kernelproof._errors import InputError\n"
        "sound = r.BUILTINS['torch']\n"
        "def load(request, device):\n"
        "    if request.operation == 'gemm_row':\n        raise InputError('its library is broken')\n"
        "    return sound.load(request, device)\n"
        "r.BUILTINS['torch'] = r.Builtin('', sound.has, load)\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    for command in (CHECK, PYTEST):
        status, output = run(command, tmp_path, PYTHONPATH=path)
        assert status == 2 and "its library is broken" in output and "should be" in output, output
        assert not (tmp_path / "out.json").exists()


def test_the_last_lines_of_mutate_tell_of_synthetic_weights(tmp_path):
    pyproject = make_project(tmp_path, "sound") / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace('bank = "synthetic"', ""))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    lines = run(["-m", "kernelproof", "mutate"], tmp_path, **offline)[1].splitlines()
    assert "synthetic" in lines[-1] and "synthetic" in next(line for line in lines if "Holds" in line)

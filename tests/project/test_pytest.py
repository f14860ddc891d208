"""The plugin in other people's projects: those that ask for it, and those that do not."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.projects import CONTRACT, known_failure, make_project, run_pytest
from support.running import read_strict_json

THEIR_OPTIONS = """
def pytest_addoption(parser):
    for name in ("--device", "--seed", "--kernel"):
        parser.addoption(name, default="theirs")
"""
THEIR_TEST = """
import sys

def test_theirs(pytestconfig):
    assert pytestconfig.getoption("device") == "{device}" and pytestconfig.getoption("--seed") == "theirs"
    assert {heavy}.isdisjoint(sys.modules)
"""
HEAVY = {"torch", "numpy", "pydantic"}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def collected(*arguments, cwd, **variables):
    done = run_pytest("--collect-only", "-q", *arguments, cwd=cwd, **variables)
    assert done.returncode in (0, 5), done.stdout
    return re.findall(r"::(test_.*)", done.stdout)


def test_a_project_that_does_not_ask_is_left_alone(tmp_path):
    write(tmp_path / "pyproject.toml", '[project]\ndependencies = ["kernelproof"]')
    write(tmp_path / "conftest.py", THEIR_OPTIONS)
    test = THEIR_TEST.format(device="mine", heavy=HEAVY)
    write(tmp_path / "test_it.py", test.replace("def ", "import pytest\n@pytest.mark.contract\ndef "))
    done = run_pytest("-m", "contract", "--device=mine", "--kernel=theirs.py:f", cwd=tmp_path)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout
    assert "Unknown pytest.mark.contract" in done.stdout and "plugins: " in done.stdout
    assert "kernelproof-bank" not in run_pytest("--help", cwd=tmp_path).stdout


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kernelproof", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and imported.isdisjoint({*HEAVY, "scipy", "ray", "jinja2"})


@pytest.mark.parametrize("folder", [".", "tests/read/late"])
def test_a_project_that_asks_keeps_its_own_options(tmp_path, folder):
    write(make_project(tmp_path, "sound") / folder / "conftest.py", THEIR_OPTIONS)
    write(tmp_path / folder / "test_it.py", THEIR_TEST.format(device="theirs", heavy={"torch"}))
    done = run_pytest("-k", "theirs", "--cases=1", cwd=tmp_path)
    assert done.returncode == 0 and "1 passed, 1 deselected" in done.stdout, done.stdout


def test_an_option_that_is_theirs_is_said_to_be_ignored_and_has_a_long_name(tmp_path):
    leaves = (
        "import pytest\n@pytest.fixture(autouse=True)\ndef leave(monkeypatch):\n    monkeypatch.chdir('/')"
    )
    write(make_project(tmp_path, "doubled") / "conftest.py", THEIR_OPTIONS + leaves)
    ours = [f"--contract={CONTRACT}", "--kernelproof-kernel=ops/decode.py:sound"]
    done = run_pytest("-m", "contract", "--device=tpu", *ours, cwd=tmp_path)
    assert done.returncode == 0 and "1 passed" in done.stdout and "--kernelproof-device" in done.stdout


def test_when_the_contract_tests_are_collected(tmp_path):
    settings = '[tool.pytest.ini_options]\ntestpaths = ["tests"]\npython_functions = ["test_t*"]'
    write(make_project(tmp_path, "sound", more=settings) / "tests" / "test_it.py", "def test_theirs(): pass")
    ours = "test_contract[small_e4m3_decode-ops/decode.py:sound]"
    assert collected(cwd=tmp_path) == ["test_theirs", ours]
    assert collected("tests", cwd=tmp_path) == ["test_theirs"]
    assert collected("tests", "-m", "contract", "--strict-markers", cwd=tmp_path) == [ours]
    assert collected(f"pyproject.toml::{ours}", "-m", "contract", cwd=tmp_path) == [ours]
    assert collected("-m", "mutation", cwd=tmp_path) == ["test_mutation[small_e4m3_decode]"]
    alone = ["-p", "kernelproof.pytest_plugin", "-m", "contract", "--seed", "3"]
    assert collected(*alone, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") == [ours]
    write(tmp_path / "tests" / "test_it.py", "def test_theirs(check_contract): check_contract()")
    assert collected("-m", "contract", cwd=tmp_path) == [ours.replace("test_contract", "test_theirs")]


def test_xdist_gives_one_table_and_one_json(tmp_path):
    make_project(tmp_path, "sound", "doubled", more=known_failure("doubled"))
    done = run_pytest("-m", "contract", "-n", 2, "--contract-json=out.json", cwd=tmp_path / "deep")
    assert done.returncode == 0 and "1 passed, 1 xfailed" in done.stdout, done.stdout
    results = read_strict_json(tmp_path / "deep" / "out.json")["results"]
    assert {each["verdict"] for each in results} == {"pass", "fail"} and done.stdout.count("ran on") == 1


@pytest.mark.parametrize(
    ("function", "status", "words"), [("wants_a_gpu", 3, "No evidence"), ("sond", 2, "sound?")]
)
def test_xdist_keeps_the_exit_status(tmp_path, function, status, words):
    done = run_pytest("-m", "contract", "-n", 1, cwd=make_project(tmp_path, function))
    assert done.returncode == status and words in done.stdout and "INTERNALERROR" not in done.stdout


def test_a_kernel_that_was_deselected_is_not_missed(tmp_path):
    done = run_pytest("-m", "contract", "-k", "sound", cwd=make_project(tmp_path, "sound", "doubled"))
    assert done.returncode == 0 and "1 passed, 1 deselected" in done.stdout


def test_from_outside_the_project_the_command_still_repeats(tmp_path):
    done = run_pytest(
        "a project", "-m", "contract", cwd=make_project(tmp_path / "a project", "doubled").parent
    )
    command = re.search("repeat: (.*)", done.stdout)[1]
    command = f"PATH={Path(sys.executable).parent}:$PATH; {command}"
    again = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, again.returncode) == (1, 1) and "1 of 1 cases" in again.stdout


def test_a_misspelt_key_is_bad_input(tmp_path):
    write(tmp_path / "pyproject.toml", "[tool.kernelproof]\nkernel = {}")
    done = run_pytest("-m", "contract", cwd=tmp_path)
    assert done.returncode == 2 and "tool.kernelproof.kernel: unknown key" in done.stdout

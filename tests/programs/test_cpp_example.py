"""The C++ example, compiled with the system's compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support.running import ROOT, kernelproof, read_strict_json, small_contract

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
QUICK = ["--bank", "synthetic", "--cases", 2]
pytestmark = pytest.mark.skipif(
    not shutil.which(COMPILER[0]) and not os.environ.get("CI"), reason="there is no C++ compiler"
)


def build(folder, name, file=None, before="", after=""):
    sources = shutil.copytree(ROOT / "examples" / "cpp", folder / "sources")
    if file:
        text = (sources / file).read_text()
        assert text.count(before) == 1
        (sources / file).write_text(text.replace(before, after))
    subprocess.run([*COMPILER, "-std=c++17", "-O1", sources / f"{name}.cpp", "-o", folder / name], check=True)
    return folder / name


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return build(tmp_path_factory.mktemp("a folder"), "kv_store")


@pytest.fixture(scope="module")
def unscaled(tmp_path_factory):
    return build(tmp_path_factory.mktemp("unscaled"), "kv_store", "kv_store.cpp", " / scale", "")


def test_it_is_right_byte_for_byte_in_both_formats(sound, tmp_path):
    contracts = ["kv_store", "kv_store_fnuz"]
    done = kernelproof("check", *contracts, "--kernel", sound, *QUICK, "--json", "out.json", cwd=tmp_path)
    assert done.returncode == 0 and "not checked, as a program" in done.stdout, done.stdout + done.stderr
    for result in read_strict_json(tmp_path / "out.json")["results"]:
        assert (
            result["verdict"] == "pass" and result["worst"]["implementation"]["code_distance"]["value"] == 0
        )


def test_without_its_scale_it_fails_with_a_diagnosis_and_a_command_that_repeats_it(unscaled, tmp_path):
    done = kernelproof(
        "check", small_contract(tmp_path, "kv_store"), "--kernel", unscaled, *QUICK, cwd=tmp_path
    )
    assert done.returncode == 1 and "byte_identical" in done.stdout
    assert re.search("matches: .*scale", done.stdout)
    again = kernelproof(*shlex.split(re.search("repeat: kernelproof (.*)", done.stdout)[1]), cwd=tmp_path)
    assert again.returncode == 1 and "1 of 1 cases did not pass" in again.stdout


def test_a_hunt_saves_a_case_that_tells_the_two_apart(sound, unscaled, tmp_path):
    done = kernelproof(
        "hunt", "kv_store", "--kernel", unscaled, "--seconds", 3, "--out", "case", cwd=tmp_path
    )
    assert done.returncode == 1 and "Saved" in done.stdout, done.stderr
    replays = [kernelproof("replay", "case", "--kernel", each, cwd=tmp_path) for each in (unscaled, sound)]
    assert [each.returncode for each in replays] == [1, 0]


def test_under_pytest(sound, unscaled, tmp_path):
    command = [sys.executable, "-m", "pytest", "-m", "contract", "--bank=synthetic", "--cases=1"]
    command += [
        f"--contract={small_contract(tmp_path, 'kv_store')}",
        f"--kernel={sound}",
        f"--kernel={unscaled}",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout


@pytest.mark.parametrize("command", [["mutate", "kv_store"], ["bench", "mla_gate"]])
def test_what_needs_python_says_so(sound, tmp_path, command):
    done = kernelproof(*command, "--kernel", sound, *QUICK, cwd=tmp_path)
    assert done.returncode == 2 and "is a program" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("", "", None),
        ("std::nearbyint", "std::round", "(tie)"),
        ("saturate ? f.max_code :", "", "(overflow)"),
    ],
)
def test_the_codec_against_the_golden_vectors(tmp_path, before, after, kind):
    program = build(tmp_path, "test_fp8", kind and "fp8.h", before, after)
    vectors = kernelproof("vectors", cwd=tmp_path).stdout
    done = subprocess.run([program], input=vectors, capture_output=True, text=True)
    assert done.returncode == bool(kind) and (kind or " 0 wrong") in done.stdout

"""The reports of one run of `check` or pytest."""

import re
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from kernelproof._cli import app, progress
from kernelproof._errors import InputError
from kernelproof._model.environment import Environment
from kernelproof._model.result import CaseResult, Finding, Result
from kernelproof._reporting import junit, markdown, page
from kernelproof._reporting.commits import commit_of, place_of
from kernelproof._reporting.single_run import SingleRun
from kernelproof._running.options import ON_SYNTHETIC, ONE_CASE
from support.projects import run_pytest
from support.reports import HOSTILE
from support.running import small_contract

OUTPUTS = ["--markdown", "out.md", "--junit", "out.xml", "--html", "out.html"]
GEMM = """
def sound(x, weight, scale):
    return (x.double() @ (weight.double() * scale[:, None]).T).bfloat16()

def flipped(x, weight, scale):
    return sound(x, weight, scale.flip(0))
"""
TESTS = """
import pytest, torch
from kernelproof.testing import assert_matches

def double(x):
    return x * 2

@pytest.mark.parametrize("size", [8, 24])
def test_sound(size):
    assert_matches(lambda x: x + x, double, (torch.randn(2, size),))

@pytest.mark.skip
def test_skipped():
    pass
"""


def commit(folder):
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "x"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True)[:12]


def test_check_writes_each_format_with_figures_limits_commit_and_diagnosis(tmp_path, monkeypatch):
    (repository := tmp_path / "kernels").mkdir()
    (repository / "gemm.py").write_text(GEMM)
    head = commit(repository)
    monkeypatch.chdir(tmp_path)
    words = [
        "check",
        small_contract(tmp_path, "gemm_row"),
        "--bank",
        "synthetic",
        "--device",
        "cpu",
        "--cases",
        "1",
    ]
    kernels = [f"--kernel=kernels/gemm.py:{name}" for name in ("sound", "flipped")]
    assert CliRunner().invoke(app, [*words, *kernels, *OUTPUTS]).exit_code == 1
    text, xml, html = ((tmp_path / name).read_text() for name in OUTPUTS[1::2])
    row = next(line for line in text.splitlines() if "gemm.py:sound` | pass" in line)
    assert "| cpu | `m 3, n 131, k 203` | 0 | RRMSE " in row and " (limit " in row
    assert text.startswith("## kernelproof: Failed: 1 of 2 results") and "Weights: synthetic" in text
    for each in (text, xml, html):
        assert f"{head} of kernels, clean" in each and "along axis 0 in reverse" in each
        assert "the layout of its operands" not in each  # it fails on plain operands too
        assert "m 3, n 131, k 203" in each and "torch" in each
    assert ElementTree.fromstring(xml.encode()).get("failures") != "0"


@pytest.mark.parametrize(
    "outputs", [["--markdown", "no/out.md"], ["--html", "."], ["--json", "a", "--junit", "a"]]
)
def test_an_output_that_cannot_be_written_is_refused_before_any_kernel_loads(tmp_path, monkeypatch, outputs):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, ["check", "e4m3_decode", "--kernel", "absent.py:f", *outputs]).exception
    assert isinstance(error, InputError) and "cannot write" in str(error)


def test_one_pytest_option_gives_the_table_of_assertions(tmp_path):
    (tmp_path / "test_double.py").write_text(TESTS)
    head = commit(tmp_path)
    done = run_pytest("--kernelproof-markdown=out.md", cwd=tmp_path)
    text = (tmp_path / "out.md").read_text()
    assert done.returncode == 0 and head in text, done.stdout
    assert "`x [2, 8]`" in text and "| `double in test_sound[24]` | `<lambda>` | pass |" in text
    assert "Partly checked" in text and "pytest skipped 1 test." in text
    assert run_pytest("--kernelproof-markdown=out.md", "-k", "skipped", cwd=tmp_path).returncode == 3
    assert (tmp_path / "out.md").read_text().startswith("## kernelproof: No evidence")


def rendered(*cases, caveats=(), lack=None, name="mine", advice=None):
    run = SingleRun("check", name, [name])
    machine = Environment("cpu", name, None, {})
    run.add(Result(name, name, "", name, 0, machine, cases=list(cases), advice=advice), caveats)
    return [each.render(run.report([], lack)) for each in (markdown, junit, page)]


PASSED, SKIPPED = CaseResult("a", "pass", "native"), CaseResult("b", "skipped", "native", reason="stopped")


@pytest.mark.parametrize(
    ("cases", "keywords", "headline"),
    [
        ([PASSED], {}, "Passed\n"),
        ([PASSED], {"caveats": [ON_SYNTHETIC]}, "Passed on synthetic weights"),
        ([PASSED], {"caveats": [ONE_CASE]}, "Partly checked"),
        ([PASSED, SKIPPED], {"lack": "Stopped before the end."}, "No evidence"),
        ([PASSED, SKIPPED], {}, "Partly checked"),
        ([SKIPPED], {}, "No evidence"),
    ],
)
def test_only_a_whole_run_reads_as_a_pass(cases, keywords, headline):
    text, xml, html = rendered(*cases, **keywords)
    is_pass = headline.startswith("Passed")
    assert text.startswith(f"## kernelproof: {headline}")
    assert ["| pass |" in text, "<h1>Passed" in html, "tag good" in html] == [is_pass] * 3
    assert (len(ElementTree.fromstring(xml.encode()).find(".//testcase")) == 0) == is_pass


def test_users_text_stays_text():
    said = {
        "findings": [Finding("envelope", HOSTILE)],
        "clues": {"values": HOSTILE},
        "explanations": {HOSTILE: 0},
    }
    case = CaseResult("a", "fail", "native", shape={HOSTILE: [1], "dtype": HOSTILE}, repeat=HOSTILE, **said)
    case.implementation, case.limits = {"rrmse": 1.0}, {"implementation": {"rrmse": 0.1}}
    text, xml, html = rendered(case, name=HOSTILE, advice=HOSTILE)
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u202e\ud800-\udfff\uffff]", text + xml + html)
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    kinds = {child.type for block in blocks for child in block.children or ()}
    assert kinds == {"text", "code_inline", "strong_open", "strong_close"}
    assert [block.type for block in blocks].count("td_open") == 9
    assert "<script" not in html and ElementTree.fromstring(xml.encode()).find(".//script") is None


def test_the_commit_says_whether_the_kernel_is_in_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (kernel := tmp_path / "mine.py").write_text("")
    assert commit_of(kernel).startswith("none")
    (tmp_path / ".gitignore").write_text("ignored.py")
    head = commit(tmp_path)
    for name in ("report.md", "ignored.py"):
        (tmp_path / name).write_text("")
    assert commit_of(place_of("mine:f")) == f"{head} of {tmp_path.name}, clean"
    assert commit_of(place_of("ignored.py:f")).endswith("dirty: ignored.py is not committed")
    kernel.write_text("changed")
    (tmp_path / "helper.py").write_text("")
    assert commit_of(kernel).endswith("dirty: 2 changed files")


def test_a_log_gets_an_occasional_line_with_the_time_left(monkeypatch, capsys):
    times = iter([0, 0, 1, 30, 120, 121])
    monkeypatch.setattr(progress, "monotonic", lambda: next(times))
    with progress.progress(2, estimates=True) as update:
        for step in (("a", 0, 10), ("b", 0, 10), ("a", 2, 10), ("b", 3, 10), ("a", 3, 10)):
            update(*step)
    assert capsys.readouterr().err.splitlines() == [
        "[1/2] a",
        "[2/2] b",
        "[2/2] b: 3 of 10, about 6 min left",
    ]


def test_each_format_has_every_figure_beside_its_limit_and_the_whole_command():
    limits = {"implementation": {"rrmse": 5e-4, "snr_db": 66.0}}
    case = CaseResult("a", "pass", "native", implementation={"rrmse": 1e-4, "snr_db": 80.0}, limits=limits)
    run = SingleRun("check", command := "kernelproof check" + " --kernel k.py:f" * 30)
    run.add(Result("c", "k", "", "synthetic", 0, Environment("cpu", "CPU", None, {}), cases=[case]), [])
    for text in (each.render(run.report([], None)) for each in (markdown, junit, page)):
        assert "RRMSE 1e-4 (limit 5e-4)" in text and "SNR 80.0 dB (at least 66.0 dB)" in text
        assert command in text


def test_each_format_says_which_convention_is_in_the_way():
    failed = CaseResult("a", "fail", "probe", findings=[Finding("envelope", "wrong")])
    for text in rendered(failed, advice="Its values are right. Add:\n\nlayouts = [contiguous]"):
        assert "Its values are right." in text and "\nlayouts = [contiguous]" in text


DECODE = """
import torch

def narrow(codes):
    return codes.float() * (codes.shape[-1] <= 128)

def plain(codes):
    return codes.float()
"""


def check_decode(folder, monkeypatch, kernel, *words):
    monkeypatch.chdir(folder)
    (folder / "decode.py").write_text(DECODE)
    contract = small_contract(folder, "e4m3_decode", "sweep = {}", "{ size = [2, 64] }, { size = [2, 100] }")
    words = [contract, "--kernel", f"decode.py:{kernel}", "--bank", "synthetic", "--cases", "1", *words]
    return CliRunner().invoke(app, ["check", *words])


def test_the_headline_says_that_a_kernel_was_wrong_at_undeclared_sizes(tmp_path, monkeypatch):
    assert check_decode(tmp_path, monkeypatch, "narrow", "--markdown", "out.md").exit_code == 0
    text = (tmp_path / "out.md").read_text()
    assert text.startswith("## kernelproof: Passed, but wrong at sizes that the contract does not declare\n")
    assert "the other sizes like them did not run" in text


def test_a_kernel_that_launched_nothing_ran_nowhere(tmp_path, monkeypatch):
    done = check_decode(tmp_path, monkeypatch, "plain", "--device", "gfx950", "--markdown", "out.md")
    (row,) = (line for line in (tmp_path / "out.md").read_text().splitlines() if "| skipped |" in line)
    assert done.exit_code == 3 and "gfx950" not in row


@pytest.mark.parametrize("option", ["--markdown", "--json"])
@pytest.mark.parametrize("name", ["decode.py", "small_e4m3_decode.toml"])
def test_a_report_does_not_overwrite_a_kernel_or_a_contract(tmp_path, monkeypatch, option, name):
    done = check_decode(tmp_path, monkeypatch, "plain", option, name)
    assert (
        "would overwrite" in f"{done.output}{done.exception}"
        and "codes" in (tmp_path / "decode.py").read_text()
    )

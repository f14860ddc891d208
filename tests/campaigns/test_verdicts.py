from dataclasses import asdict
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_processes
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from support.campaigns import SOUND, results, rows
from support.reports import all_formats
from support.running import kernelproof, small_contract

STORE = Path("s.db")
_OTHERS = """import time
def refuses(x, weight, scale): raise ValueError("needs a GPU, not the cpu")
def hangs(x, weight, scale): time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("kernel", "status", "verdict"),
    [
        ("mine.py:gemm_row", 1, "fail"),
        ("triton", 0, "pass"),
        ("others.py:refuses", 3, "skipped"),
        ("others.py:hangs", 1, "error"),
        ("aiter-triton-k128", 3, "skipped"),
    ],
)
def test_a_first_run_gives_what_check_gives(folder, kernel, status, verdict):
    (folder / "others.py").write_text(_OTHERS)
    (folder / "broken").touch()
    kernel, timeout = str(folder / kernel) if ":" in kernel else kernel, 1 if "hangs" in kernel else 60
    sizes = ("{ m = 1, n = 1100, k = 1024 }", "interpreter_shapes = [{ m = 1, n = 16, k = 32 }]\n")
    contract = small_contract(folder, "gemm_row", *(sizes[::-1] if kernel == "triton" else ()))
    options = ("--kernel", kernel, "--timeout", timeout)
    done = kernelproof("campaign", "c.toml", "--store", STORE, *options, cwd=folder)
    with Runner(Options("synthetic", "cpu", 6, timeout=timeout), in_processes) as runner:
        (checked,) = runner.run(*select([contract], [kernel]).pairs[0])
    (stored,) = results(STORE)
    assert (done.returncode, stored.verdict) == (status, verdict), done.stdout + done.stderr
    assert repr(asdict(stored)) == repr(asdict(checked))
    assert rows(STORE, "SELECT status, skipped FROM results") == [(checked.status, checked.count("skipped"))]


def test_a_failure_is_stored_with_its_diagnosis_map_and_limits(campaign, folder):
    (folder / "broken").touch()
    status, output = campaign()
    (result,) = results(STORE)
    assert (status, result.diagnosis) == (1, "`kp.dequantize(weight, scale)` is rounded to bf16")
    assert "Failed: 1 fail." in output
    assert result.cases[0].repeat in output
    wrong = result.cases[0].wrong
    assert (wrong.axes, wrong.shape) == (["row", "column"], [3, 131])
    assert sum(map(sum, wrong.counts)) == result.cases[0].findings[0].figure
    sql = "SELECT value, bound, id FROM figures JOIN cases ON number = worst WHERE kind = ? AND name = ?"
    for name, limit in (("rrmse", 5e-4), ("snr_db", 66)):
        worst = result.worst("implementation")[name]
        assert rows(STORE, sql, "implementation", name) == [(worst.value, limit, worst.case)]


def test_a_known_failure_leaves_the_exit_status_alone_and_is_not_retried(campaign, folder):
    (folder / "broken").touch()
    (folder / "pyproject.toml").write_text(
        '[[tool.kernelproof.known_failures]]\nkernel = "mine.py:gemm_row"\ncontracts = ["gemm_row"]\n'
        'cases = ["*"]\nchecks = ["*"]\nreason = "it rounds twice"\n'
    )
    assert [campaign()[0], campaign()[0]] == [0, 0]
    assert results(STORE)[0].known
    assert rows(STORE, "SELECT sum(retry) FROM cases") == [(0,)]


def test_a_declared_shape_that_is_skipped_is_no_pass_anywhere(campaign, folder):
    small_contract(folder, "gemm_row", shapes="{ m = 3, n = 131, k = 203 }, { m = 2, n = 16, k = 32 }")
    (folder / "picky.py").write_text(
        "def gemm_row(x, weight, scale):\n    if len(x) == 2: raise ValueError('not on the cpu')\n" + SOUND
    )
    status, output = campaign("--kernel", "picky.py:gemm_row", "--kernel", "torch")
    assert status == all_formats(folder / STORE)[0] != 0 and "holds" not in output


def test_a_budget_of_time_that_ends_short_of_its_cases_says_so(campaign, monkeypatch):
    clock = iter(range(10**6))  # a second for each look at it
    monkeypatch.setattr("kernelproof._campaigns.scheduler.monotonic", lambda: next(clock))
    status, output = campaign("--minutes", 3, "--cases", 500)
    assert (status, "ran out before each result had its 500 bank cases" in output) == (0, True)


def test_a_budget_of_time_is_filled_with_further_bank_cases(campaign):
    assert campaign("--minutes", 100, "--cases", 11)[0] == 0
    assert len({case.id for case in results(STORE)[0].cases if case.source != "probe"}) == 11


def test_time_that_ends_before_the_probes_is_no_pass_and_can_be_resumed(campaign, monkeypatch):
    clock = iter(range(10**6))  # a second for each look at it
    monkeypatch.setattr("kernelproof._campaigns.scheduler.monotonic", lambda: next(clock))
    status, output = campaign("--minutes", 0.2, "--run-id", "a")
    assert (status, "ran out before every probe" in output, "unfinished" in output) == (3, True, True)
    assert 0 in (campaign("--minutes", 0.2, "--run-id", "a")[0] for _ in range(9))
    assert campaign("--minutes", 1, "--run-id", "b")[0] == 0
    short, long = (results(STORE, run)[0] for run in "ab")
    assert short.count("pass") == len(short.cases) < len(long.cases)
    assert rows(STORE, "SELECT count(*) FROM cases WHERE verdict IS NULL") == [(0,)]


def test_paths_are_relative_to_the_file(campaign, folder, monkeypatch):
    (folder / "elsewhere").mkdir()
    monkeypatch.chdir(folder / "elsewhere")
    assert campaign(file="../c.toml")[0] == 0
    assert results(STORE)[0].kernel == "mine.py:gemm_row"


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        ("# nothing", (), "has no keys"),
        ("kernel = []", (), "kernel: unknown key; did you mean kernels"),
        ("contracts = []", (), "contracts: should have at least 1"),
        ('contracts = ["gemm_rwo"]', (), "did you mean gemm_row"),
        ('kernels = ["trito"]', (), "did you mean triton"),
        ('banks = ["./gone"]', (), "gone' does not exist"),
        ("[budget]\ncases = 0", (), "budget.cases"),
        ("[budget]\nminutes = nan", (), "budget.minutes"),
        ('kernels = ["mine.py:gemm"]\ncontracts = ["gemm_row"]\nbanks = ["synthetic"]', (), "has no 'gemm'"),
        ("seed = 0", ("--cases", 0), "budget"),
        ("seed = 0", ("--minutes", -1), "budget"),
        ("seed = 0", ("--run-id", "a\nb"), "--run-id"),
        ("seed = 0", ("--ray", "nowhere"), "HOST:PORT|not installed"),
    ],
)
def test_bad_input_is_named_and_makes_no_store(campaign, folder, content, arguments, words):
    (folder / "c.toml").write_text(content)
    with pytest.raises(InputError, match=words):
        campaign(*arguments)
    assert not STORE.exists()


def test_a_misspelt_campaign_is_bad_input(campaign):
    with pytest.raises(InputError, match="did you mean nightly"):
        campaign(file="nighty")

"""What settles a failure, and what the report says until something does."""

import pytest

from kernelproof._reporting.gather import gather
from support import checkpoints
from support.campaigns import SOUND, TOO_ROUNDED, results, rows
from support.reports import changes, kinds
from support.running import kernelproof, small_contract

KNOWN = (
    '[[tool.kernelproof.known_failures]]\nkernel = "mine.py:gemm_row"\ncontracts = ["gemm_row"]\n'
    'cases = ["*"]\nchecks = ["*"]\nreason = "it rounds twice"\n'
)


@pytest.fixture
def store(folder):
    return folder / "s.db"


def from_bank(store):
    return {case.id for case in results(store)[0].cases if case.source != "probe"}


@pytest.mark.parametrize("kernel", ["k.py:gemm_row", "k:gemm_row"])
def test_a_pass_in_another_checkout_settles_nothing(folder, store, kernel):
    def night(team, body):
        (folder / team).mkdir(exist_ok=True)
        (folder / team / "k.py").write_text(f"def gemm_row(x, weight, scale):\n{body}")
        (folder / team / "pyproject.toml").write_text(
            f'[tool.kernelproof.kernels]\n"{kernel}" = ["{contract}"]'
        )
        options = ("--store", store, "--bank", "synthetic", "--cases", 1, "--device", "cpu")
        done = kernelproof("campaign", "nightly", *options, cwd=folder / team)
        assert done.returncode == (body == TOO_ROUNDED), done.stdout + done.stderr
        return from_bank(store)

    contract = small_contract(folder, "gemm_row")
    failed = night("a", TOO_ROUNDED)
    assert failed < night("b", SOUND)
    assert "fixed" not in kinds(store) and str(folder / "a") in changes(store)[0][2]
    assert failed < night("a", SOUND)
    assert kinds(store) == ["fixed", "kernel"]


def test_a_pass_on_other_weights_of_the_same_name_settles_nothing(campaign, folder, store):
    def night(factor):
        tensors = {name: each * factor for name, each in checkpoints.llama().items()}
        campaign("--cases", 1, "--bank", checkpoints.save_sharded(folder / "llama", tensors, {}))
        return from_bank(store)

    (folder / "broken").touch()
    failed = night(1)
    (folder / "broken").unlink()
    assert failed < night(2)
    assert kinds(store) == ["not-retried", "bank"]
    assert failed < night(1)
    assert "not-retried" not in kinds(store)
    assert not failed & night(1)


@pytest.mark.parametrize("always_known", [False, True])
def test_a_known_failure_is_retried_once_no_entry_covers_it(campaign, folder, store, always_known):
    (folder / "broken").touch()
    failed = set()
    for entry in (KNOWN * always_known, KNOWN, KNOWN):
        (folder / "pyproject.toml").write_text(entry)
        assert campaign("--cases", 1)[0] == (not entry)
        failed |= from_bank(store)
    assert len(from_bank(store)) == 1
    (folder / "pyproject.toml").unlink()
    assert campaign("--cases", 1)[0] == 1
    assert failed < from_bank(store)


def test_two_spellings_are_one_kernel_to_the_report(campaign, folder, store):
    (folder / "broken").touch()
    campaign("--run-id", "a", "--cases", 1)
    campaign("--cases", 1, "--kernel", "./mine.py:gemm_row")
    assert kinds(store) == ["still-failing"] and "since run a" in changes(store)[0][2]
    (folder / "broken").unlink()
    campaign("--cases", 1, "--kernel", folder / "mine.py:gemm_row")
    assert kinds(store) == ["fixed"]
    report = gather(store, None)
    assert (len(report.entries[0].series[0].points), report.maps[0].covered) == (3, 3)


def test_two_kernels_of_one_run_never_share_a_history(campaign, folder, store):
    (folder / "link.py").symlink_to("mine.py")
    for _ in "ab":
        campaign("--cases", 1, "--kernel", "mine.py:gemm_row", "--kernel", "link.py:gemm_row")
    assert rows(store, "SELECT count(DISTINCT kernel) FROM results GROUP BY track") == [(1,), (1,)]


def test_every_report_warns_of_a_failure_that_is_left_out(campaign, command, folder, store):
    campaign("--cases", 1, "--kernel", "torch")
    (folder / "broken").touch()
    campaign("--cases", 1, "--run-id", "bad")
    (folder / "broken").unlink()
    for _ in "ab":
        campaign("--cases", 1, "--kernel", "torch")
        status, output = command("report", "--store", store)
        assert status == 0 and output.startswith("Passed, with 1 warning")
        assert "Not retried: small_gemm_row on mine.py:gemm_row" in output and "run bad" in output
    campaign("--cases", 1)
    campaign("--cases", 1, "--kernel", "torch")
    assert kinds(store) == []

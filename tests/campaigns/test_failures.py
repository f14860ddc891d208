"""What settles a failure, and what the report says until something does."""

import re
import shlex
from dataclasses import replace

import pytest

from kernelproof._errors import InputError
from kernelproof._reporting.gather import gather
from support import checkpoints
from support.campaigns import KNOWN, SOUND, TOO_ROUNDED, results, rows
from support.reports import MACHINE, Case, Outcome, all_formats, changes, kinds, night
from support.running import kernelproof, small_contract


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
        assert done.returncode == (3 if team == "b" else body == TOO_ROUNDED), done.stdout + done.stderr
        return from_bank(store)

    contract = small_contract(folder, "gemm_row")
    failed = night("a", TOO_ROUNDED)
    assert failed < night("b", SOUND)
    assert "fixed" not in kinds(store) and str(folder / "a") in changes(store)[0][2]
    assert failed < night("a", SOUND)
    assert kinds(store) == ["fixed", "kernel"]


def test_a_fault_that_needs_the_contracts_order_of_shapes_fails_every_night(campaign, folder):
    small_contract(folder, "gemm_row", shapes="{ m = 3, n = 8, k = 16 }, { m = 5, n = 8, k = 16 }")
    (folder / "k.py").write_text(
        f"rows = []\ndef sound(x, weight, scale):\n{SOUND}def cached(x, weight, scale):\n"
        "    rows.append(len(x))\n    y = sound(x, weight, scale)\n    y[rows[0] :] = 0\n    return y\n"
    )
    options = ("--store", "s.db", "--kernel", "k.py:cached", "--cases", 3)
    assert [kernelproof("campaign", "c.toml", *options, cwd=folder).returncode for _ in "ab"] == [1, 1]


def test_an_empty_bank_is_not_the_current_folder(campaign):
    with pytest.raises(InputError, match="does not exist"):
        campaign("--bank", "")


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


def test_no_run_is_green_while_a_failure_is_left_out(campaign, command, folder, store):
    campaign("--cases", 1, "--kernel", "torch")
    (folder / "broken").touch()
    campaign("--cases", 1, "--run-id", "bad")
    (folder / "broken").unlink()
    for _ in "ab":
        for status, output in (
            campaign("--cases", 1, "--kernel", "torch"),
            command("report", "--store", store),
        ):
            assert status == 3 and "holds" not in output and "Passed" not in output
            assert "small_gemm_row on mine.py:gemm_row" in output and "run bad" in output
    assert campaign("--cases", 1)[0] == campaign("--cases", 1, "--kernel", "torch")[0] == 0
    assert kinds(store) == []


def test_a_dismissed_failure_is_shown_with_its_reason_until_it_fails_again(campaign, command, folder, store):
    (folder / "broken").touch()
    campaign("--cases", 1)
    others = ("--cases", 1, "--kernel", "torch", "--run-id")
    hint = re.search(r"kernelproof (dismiss .*) --reason", campaign(*others, "a")[1])[1]
    assert command(*shlex.split(hint), "--reason", "it was <b>retired</b>")[0] == 0
    for run in "ab":
        status, output = campaign(*others, run)
        assert status == 0 and "it was <b>retired</b>" in output
        status, formats = all_formats(store)
        assert status == 0 and all("retired" in text for text in formats.values())
        assert "<b>retired" not in formats["html"]
    assert campaign("--cases", 1)[0] == 1
    assert campaign(*others, "c")[0] == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--reason", " "), "--reason"),
        (("--reason", "r", "--kernel", "mine.py:gem"), "did you mean mine.py:gemm_row"),
        (("--reason", "r", "--case", "bank-99"), "no unsettled failure"),
        (("--reason", "r", "--store", "other.db"), "does not exist"),
    ],
)
def test_a_bad_dismissal_changes_nothing(command, store, arguments, words):
    night(store, "1", Outcome([Case(0, "fail")], kernel="mine.py:gemm_row"))
    before = store.read_bytes()
    with pytest.raises(InputError, match=words):
        command("dismiss", "--store", store, *arguments)
    assert store.read_bytes() == before and not store.with_name("other.db").exists()


def test_a_dismissal_covers_only_what_it_names(command, store):
    night(store, "1", Outcome([Case(0, "fail"), Case(1, "fail")]))
    night(store, "2", Outcome([Case(2)]))
    for at, status in ((0, 3), (1, 0)):
        command("dismiss", "--store", store, "--reason", "r", "--case", Case(at).id)
        assert all_formats(store)[0] == status
    assert all_formats(store, "--run-id", "1")[0] == 1


@pytest.mark.parametrize(
    "elsewhere", [replace(MACHINE, device="cpu", architecture=None), replace(MACHINE, architecture="gfx950")]
)
def test_a_pass_on_another_kind_of_device_settles_nothing(store, elsewhere):
    night(store, "1", Outcome([Case(0, "fail")]))
    night(store, "2", Outcome([Case(0)]), machine=elsewhere)
    assert all_formats(store)[0] == 3 and "fixed" not in kinds(store)
    assert "a pass on sm_90" in changes(store)[0][2]
    night(store, "3", Outcome([Case(0)]), machine=replace(MACHINE, device="cuda:3"))
    assert all_formats(store)[0] == 0


def test_a_bank_that_has_moved_settles_its_failures(campaign, folder):
    checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {})
    (folder / "broken").touch()
    campaign("--cases", 1, "--bank", "./llama")
    (folder / "broken").unlink()
    assert campaign("--cases", 1)[0] == 3
    (folder / "llama").rename(folder / "moved")
    assert campaign("--cases", 1, "--bank", "./moved")[0] == 0


def test_an_old_pass_is_not_given_again_past_a_later_failure(campaign, folder):
    campaign("--cases", 1, "--run-id", "a")
    (folder / "broken").touch()
    campaign("--cases", 1)
    assert campaign("--cases", 1, "--run-id", "a")[0] == 3

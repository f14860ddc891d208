from dataclasses import replace

import pytest

from kernelproof._errors import InputError
from kernelproof._reporting.gather import gather
from support.reports import MACHINE, Case, Outcome, all_formats, changes, kinds, night

FAILING = Outcome([Case(0, "fail"), Case("edges")])


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.mark.parametrize(
    ("before", "after", "kind", "words"),
    [
        (Outcome(), FAILING, "new-failure", "1 of 2 cases did not pass; 1 of them passed when last tried"),
        (Outcome(), Outcome([Case(5, "fail")]), "new-failure", "had not run before"),
        (Outcome(), Outcome([Case(5), Case("edges", "error")]), "new-failure", "passed when last tried"),
        (Outcome([], reason="no GPU"), FAILING, "new-failure", "did not run last time"),
        (Outcome([Case(0, "fail", known=True)]), FAILING, "new-failure", "did not pass."),
        (FAILING, Outcome([Case(0, "fail"), Case(1, "fail")]), "still-failing", "since run 1"),
        (FAILING, Outcome([Case(0, "fail"), Case("edges", "fail")]), "more-failures", "1 of them passed"),
        (FAILING, Outcome([Case(0), Case(1)]), "fixed", "1 case"),
        (FAILING, Outcome([Case(1)]), "not-retried", "in run 1, with no pass since"),
        (FAILING, Outcome([Case(0, "skipped"), Case(1)]), "not-retried", "in run 1, with no pass since"),
        (FAILING, Outcome([Case(0, "fail", known=True)]), "now-known", "1 case"),
        (Outcome(), Outcome([], reason="no GPU"), "not-run", "no GPU"),
        (Outcome(), Outcome([Case(1), Case("edges", "skipped")]), "more-skips", "1 case skipped"),
        (Outcome([], reason="no GPU"), Outcome(), "added", "2 cases ran"),
        (Outcome(), Outcome(contract_hash="decade"), "contract", "from c0ffee to decade"),
        (Outcome(), Outcome(source_hash="feed"), "kernel", "mine.py"),
    ],
)
def test_each_change_of_a_result(store, before, after, kind, words):
    night(store, "1", before)
    night(store, "2", after)
    ((found, _, message),) = changes(store)
    assert found == kind and words in message


def test_other_layers_are_no_change(store):
    night(store, "1", Outcome([Case(0), Case(1)]))
    night(store, "2", Outcome([Case(2, error=1.5e-4), Case(3)]))
    assert changes(store) == []


def test_a_result_that_left_the_plan(store):
    night(store, "1", Outcome(), replace(FAILING, kernel="other"))
    night(store, "2", Outcome())
    assert kinds(store) == ["not-retried", "not-run"]
    assert changes(store)[1] == ("not-run", "gemm on other", "It is not in this run's plan, and had failed.")


def test_versions_hardware_and_banks(store):
    newer = replace(MACHINE, device_name="Next GPU", versions={"torch": "2.12.0", "triton": "3.6.0"})
    night(store, "1", Outcome())
    night(store, "2", Outcome(machine=newer), fingerprint="2")  # its cases ran elsewhere than it was loaded
    assert [message for _, _, message in changes(store)] == [
        "torch 2.11.0 → 2.12.0",
        "Test GPU (sm_90) → Next GPU (sm_90)",
        "model has other contents.",
    ]


def test_another_gpu_of_the_same_kind_and_a_new_kernels_library_are_no_change(store):
    with_library = replace(MACHINE, versions=MACHINE.versions | {"aiter": "1"})
    night(store, "1", Outcome())
    night(
        store,
        "2",
        Outcome(machine=replace(MACHINE, device="cuda:3")),
        Outcome(kernel="new", machine=with_library),
    )
    assert kinds(store) == ["added"]


@pytest.mark.parametrize(
    "between",
    [
        {"campaign": "weekly"},
        {"finished": False},
        {"bank": "another"},
        {"machine": replace(MACHINE, device_name="Other GPU")},
        {"narrowed": True},
    ],
)
def test_a_run_that_is_less_alike_is_passed_over(store, between):
    both = Outcome(), Outcome(kernel="other")
    night(store, "1", *both)
    night(
        store,
        "2",
        *both[: 1 if "narrowed" in between else 2],
        **{k: v for k, v in between.items() if k != "narrowed"},
    )
    night(store, "3", *both)
    assert gather(store, None).earlier.id == "1"
    night(store, "4", *both)
    assert gather(store, None).earlier.id == "3"


def test_with_nothing_better_any_run_of_the_same_results_serves(store):
    night(store, "1", Outcome(), campaign="weekly", finished=False)
    night(store, "2", Outcome(kernel="other"), campaign="hourly")
    assert gather(store, None).earlier is None
    night(store, "3", FAILING)
    assert gather(store, None).earlier.id == "1" and kinds(store) == ["new-failure"]


def test_later_runs_change_nothing_in_an_old_report(store):
    night(store, "1", Outcome())
    night(store, "2", Outcome([Case(1)]))
    before = all_formats(store)
    night(store, "3", Outcome([Case(1, "fail", 1.0), Case(9)]))
    assert all_formats(store, "--run-id", "2") == before


def test_a_new_failure_leads_every_format_ahead_of_old_ones(store):
    others = [replace(FAILING, kernel=f"old{i}") for i in range(3)]
    night(store, "1", *others, Outcome(kernel="planted"))
    night(store, "2", *others, replace(FAILING, kernel="planted"))
    for text in all_formats(store)[1].values():
        assert text.index("planted") < text.index("old0")


def test_probes_that_take_turns_are_compared_with_their_own_last_turn(store):
    for number in range(8):
        night(store, str(number), Outcome([Case(number), Case(f"p{number}")]))
    night(store, "8", Outcome([Case(8), Case("p0", "fail")]))
    assert "1 of them passed when last tried" in changes(store)[0][2]


@pytest.mark.parametrize("case", [Case("odd", "skipped"), Case("odd", "fail", known=True)])
def test_a_probe_that_comes_and_goes_is_no_change(store, case):
    for number in range(4):
        night(store, str(number), Outcome([Case(number), case if number % 2 else Case("even")]))
        assert changes(store) == []


@pytest.mark.parametrize("finished", [True, False])
def test_a_failure_is_warned_of_until_it_runs_again(store, finished):
    night(store, "1", Outcome())
    night(store, "2", FAILING, finished=finished)
    for number in (3, 4):
        night(store, str(number), Outcome([Case(number)]))
        assert kinds(store) == ["not-retried"]
    night(store, "5", Outcome([Case(5)]), campaign="weekly")
    assert kinds(store) == []
    night(store, "6", Outcome(), campaign="weekly")
    night(store, "7", Outcome([Case(7)]))
    assert (kinds(store), kinds(store, "4")) == ([], ["not-retried"])


def test_an_unknown_run_id_lists_the_latest_and_guesses_none(store):
    for number in range(1, 9):
        night(store, str(number), Outcome())
    with pytest.raises(InputError, match=r"no run '12'; the latest are 8, 7, 6, 5, 4$"):
        gather(store, "12")

import os
import signal
from multiprocessing import active_children

import pytest

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_processes
from kernelproof._running.jobs import Jobs
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from kernelproof._running.sharing import share
from support.running import small_contract

KERNELS = """
import time

calls = []

def wrong_from_its_second_contract(codes):
    calls.append(codes.shape)
    return codes.float() * (2 if codes.ndim == 1 and (19, 33) in calls else 1)

def stalls(codes):
    calls.append(codes.shape)
    time.sleep(200 if len(calls) == 3 else 0)
    return codes.float() * 2
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "k.py").write_text(KERNELS)
    (tmp_path / "flat.toml").write_text('extends = "e4m3_decode"\nshapes = [{ size = [77] }]\n')
    monkeypatch.chdir(tmp_path)
    return tmp_path


def selection_of(*pairs):
    selection = select([pairs[0][0]], pairs[0][1:])
    for contract, *kernels in pairs[1:]:
        selection.pairs.extend(select([contract], kernels).pairs)
    return selection


def new_runner():
    return Runner(Options("synthetic", "cpu", cases=2), in_processes)


def test_any_number_of_jobs_gives_the_same_results_in_the_same_order(folder):
    stateful = "k.py:wrong_from_its_second_contract"
    selection = selection_of(
        (small_contract(folder, "e4m3_decode"), "torch", stateful),
        (small_contract(folder, "prepack_row"), "torch"),
        ("flat.toml", stateful),
    )
    found = []
    for count in (1, 3):
        with Jobs(runner := new_runner(), selection, count) as jobs:
            jobs.start()
            assert len(active_children()) <= 2 * (count > 1)
            found.append([each for contract, _ in selection.pairs for each in jobs.results(contract)])
        assert not active_children() and not runner.unfinished
    assert repr(found[0]) == repr(found[1])
    assert [each.verdict for each in found[1]] == ["pass", "pass", "pass", "fail"]


def stalled(folder):
    selection = selection_of((small_contract(folder, "e4m3_decode"), "k.py:stalls"), ("flat.toml", "torch"))
    jobs = Jobs(runner := new_runner(), selection, 2)
    jobs.start()
    return jobs, runner, selection.pairs[0][0]


def test_stopped_jobs_keep_their_failures_and_are_no_pass(folder):
    def interrupt(name, done, total):
        if name.startswith("small") and done == 2:
            raise KeyboardInterrupt

    jobs, runner, contract = stalled(folder)
    with pytest.raises(KeyboardInterrupt), jobs:
        jobs.results(contract, interrupt)
    first = runner.unfinished[0]
    assert [case.verdict for case in first.cases[:3]] == ["fail", "fail", "skipped"] and first.unchecked


def test_a_job_that_is_killed_is_an_error(folder):
    def kill(name, done, total):
        for job in active_children() if name.startswith("small") else ():
            os.kill(job.pid, signal.SIGKILL)

    jobs, _, contract = stalled(folder)
    with pytest.raises(InputError, match="a job ended with status -9"), jobs:
        jobs.results(contract, kill)


@pytest.mark.parametrize(("free", "processes"), [(1 << 40, 2), (3 << 30, 2), (3 << 29, 1)])
def test_by_default_it_takes_the_cores_that_memory_allows(folder, monkeypatch, free, processes):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16))
    monkeypatch.setattr("kernelproof._running.sharing.available", lambda: free)
    selection = select(["e4m3_decode", "flat.toml"], ["torch"])
    assert share(new_runner(), selection, None).processes == processes


def test_fewer_than_one_job_is_refused():
    with pytest.raises(InputError, match="--jobs must be at least 1, not 0"):
        Jobs(new_runner(), select(["e4m3_decode"], ["torch"]), 0)

import resource
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kernelproof._campaigns.fingerprints import kernel_hashes
from kernelproof._errors import InputError
from support import checkpoints
from support.campaigns import KNOWN, contents, results, rows, start, wait_for
from support.running import small_contract

STORE = Path("s.db")
RUN = ("c.toml", "--store", STORE, "--run-id", "a")


def held(folder, *arguments):
    """A campaign whose kernel waits in its fourth case."""
    (folder / "gate").write_text("." * 3)
    process = start(*arguments, cwd=folder)
    wait_for(folder / "waiting", process)
    return process


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_goes_on_with_nothing_lost_and_nothing_twice(campaign, folder, how):
    (folder / "broken").touch()
    process = held(folder, *RUN)
    process.send_signal(how)
    output = process.communicate()[0]
    assert process.returncode == (-9 if how == signal.SIGKILL else 1), output
    assert how == signal.SIGKILL or "To go on: kernelproof campaign c.toml --store s.db --run-id a" in output
    assert (len(results(STORE)[0].cases), rows(STORE, "SELECT ended FROM runs")) == (3, [(None,)])
    (folder / "gate").unlink()
    *ended, unended = dict.fromkeys((folder / "calls").read_text().split())
    (folder / "calls").unlink()
    assert campaign("--run-id", "a")[0] == 1
    resumed = (folder / "calls").read_text().split()
    assert (resumed[0], set(ended) & set(resumed)) == (unended, set())
    campaign("--run-id", "a", store="whole.db")
    assert contents(STORE) == contents(Path("whole.db"))
    assert (list(folder.glob("s.db-*")), rows(STORE, "PRAGMA journal_mode")) == ([], [("delete",)])


def test_an_interrupted_run_is_no_pass(folder):
    process = held(folder, *RUN)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert (process.returncode, "unfinished" in output, "holds" in output) == (3, True, False)


def test_a_full_disk_stops_a_run_and_loses_nothing(campaign, folder):
    campaign("--cases", 60, store="whole.db")
    room = Path("whole.db").stat().st_size - 20_000
    process = start(
        *RUN,
        "--cases",
        60,
        cwd=folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    output = process.communicate()[0]
    assert (process.returncode, "disk full" in output, "Traceback" in output) == (2, True, False)
    assert "--run-id a" in output
    assert 0 < len(results(STORE)[0].cases) < 60
    assert campaign("--run-id", "a", "--cases", 60)[0] == 0
    assert contents(STORE) == contents(Path("whole.db"))


def test_a_run_keeps_its_id_to_itself_and_shares_its_store(campaign, folder):
    process = held(folder, *RUN)
    try:
        with pytest.raises(InputError, match="run a is going on in another process"):
            campaign("--run-id", "a")
        assert campaign("--run-id", "b", "--kernel", "torch")[0] == 0
        assert len(results(STORE, "a")[0].cases) == 3
    finally:
        (folder / "gate").unlink()
        output = process.communicate()[0]
    assert process.returncode == 0, output
    assert [case.id for case in results(STORE, "a")[0].cases] == [c.id for c in results(STORE, "b")[0].cases]


def test_a_finished_run_is_shown_again_and_not_run_again(campaign, folder):
    (folder / "broken").touch()
    campaign("--run-id", "a")
    before = STORE.read_bytes(), (folder / "calls").read_text()
    status, output = campaign("--run-id", "a")
    assert (status, "nothing is run again" in output) == (1, True)
    assert (STORE.read_bytes(), (folder / "calls").read_text()) == before


def change_a_weight(folder):
    shard = next((folder / "llama").glob("*.safetensors"))
    raw = bytearray(shard.read_bytes())
    raw[len(raw) // 2] ^= 1
    shard.write_bytes(raw)


@pytest.mark.parametrize(
    ("change", "arguments", "words"),
    [
        (lambda at: small_contract(at, "gemm_row", "cases = 3"), (), "contract small_gemm_row has changed"),
        (lambda at: (at / "mine.py").write_text("# gone"), (), "mine.py:gemm_row has changed, in mine.py"),
        (change_a_weight, (), "bank .*llama has changed"),
        (id, ("--kernel", "torch"), "kernel mine.py:gemm_row is left out; kernel torch is new"),
        (id, ("--seed", 1), "seed was 0 and is now 1"),
    ],
)
def test_a_changed_run_is_refused_by_name(campaign, folder, change, arguments, words):
    same = ("--run-id", "a", "--bank", checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {}))
    campaign(*same)
    before = STORE.read_bytes()
    change(folder)
    with pytest.raises(InputError, match=words):
        campaign(*same, *arguments)
    assert STORE.read_bytes() == before


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("UPDATE environments SET content = json_set(content, '$.versions.torch', '1.0')", "torch was 1.0"),
        ("UPDATE environments SET content = json_set(content, '$.device', 'cuda:0')", "it ran on cuda:0"),
        ("UPDATE environments SET content = json_set(content, '$.architecture', 'sm_90')", "ran on .*sm_90"),
        ("UPDATE results SET environment = NULL, reason = 'absent'", "was skipped, and can now run"),
        ("UPDATE runs SET campaign = 'other'", "of the campaign other"),
        ("UPDATE runs SET settings = json_remove(settings, '$.last_writes')", "an earlier kernelproof"),
    ],
)
def test_a_run_of_another_machine_or_library_is_refused_by_name(campaign, finished, edit, words):
    campaign("--run-id", "a", "--cases", 1)
    with closing(sqlite3.connect(STORE)) as connection, connection:
        connection.execute("UPDATE runs SET ended = iif(?, ended, NULL)", [finished])
        connection.execute(edit)
    with pytest.raises(InputError, match=words):
        campaign("--run-id", "a", "--cases", 1)


def test_a_known_failure_that_has_left_the_record_is_not_excused_again(campaign, folder):
    (folder / "broken").touch()
    (folder / "pyproject.toml").write_text(KNOWN)
    assert campaign("--run-id", "a", "--cases", 1)[0] == 0
    (folder / "pyproject.toml").unlink()
    with pytest.raises(InputError, match="the known failures have changed"):
        campaign("--run-id", "a", "--cases", 1)


def test_a_large_bank_that_was_written_between_its_sampled_blocks_is_refused(campaign, folder, monkeypatch):
    monkeypatch.setattr("kernelproof._campaigns.fingerprints._BANK_BYTES", 1000)
    bank = checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {}, shards=1)
    campaign("--run-id", "a", "--cases", 1, "--bank", bank)
    change_a_weight(folder)
    with pytest.raises(InputError, match=r"bank .*llama has"):
        campaign("--run-id", "a", "--cases", 1, "--bank", bank)


def test_a_program_is_its_bytes(folder):
    (folder / "run").write_text("#!/bin/sh\n")
    before = kernel_hashes("./run")
    (folder / "run").write_text("#!/bin/sh\nexit 1\n")
    assert kernel_hashes("./run") != before

import math
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._model.result import CaseResult
from kernelproof._store import failures, history
from kernelproof._store.reader import open_reader
from kernelproof._store.records import BankRecord, EndedCase, Pair, PlannedCase, Run
from kernelproof._store.writer import open_writer
from support.campaigns import results, rows
from support.reports import all_formats

FORMAT_1 = Path(__file__).with_name("format-1.db")


@pytest.fixture
def store(tmp_path):
    return Path(shutil.copy(FORMAT_1, tmp_path / "a ?#%store.db"))


def test_a_format_1_store_is_read_and_written(store):
    (result,) = results(store, "second")
    assert (result.verdict, result.diagnosis) == ("fail", "dequantized weights are rounded to bf16")
    assert result.cases[0].wrong.shape == [3, 131]
    with open_writer(store) as writer:
        run = writer.begin(Run("third", "c", ""), [], writer.pairs(writer.run("second")))
        retries = failures.retries(writer, run, writer.pairs(run)[0])
        assert failures.Retry(result.cases[0].id, "synthetic", None) in retries


def test_a_format_1_store_is_read_as_it_is_and_migrated_whole(store):
    tables = [name for (name,) in rows(store, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    before = [rows(store, f"SELECT * FROM {table}") for table in tables], all_formats(store)
    assert store.read_bytes() == FORMAT_1.read_bytes()
    with open_writer(store), open_writer(store.with_name("new.db")):
        pass
    assert ([rows(store, f"SELECT * FROM {table}") for table in tables], all_formats(store)) == before
    assert rows(store, "PRAGMA user_version") == [(2,)]
    names = "SELECT name FROM sqlite_master ORDER BY name"
    assert rows(store, names) == rows(store.with_name("new.db"), names)


def execute(sql):
    def change(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(sql)

    return change


def overwrite_a_table(path):
    ((page,),) = rows(path, "SELECT rootpage FROM sqlite_master WHERE name = 'figures'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xa5" * 4096)


@pytest.mark.parametrize("opener", [open_reader, open_writer])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_text("some notes"), "not a kernelproof store"),
        (execute("PRAGMA application_id = 0; PRAGMA journal_mode = WAL"), "not a kernelproof store"),
        (execute("PRAGMA user_version = 3"), "needs a newer kernelproof"),
        (execute("DROP TABLE figures"), "damaged.*lacks figures"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
        (lambda path: os.truncate(path, path.stat().st_size - 100), "damaged"),
        (overwrite_a_table, "damaged"),
    ],
)
def test_a_damaged_foreign_or_newer_store_is_refused_and_untouched(store, opener, damage, words):
    damage(store)
    before = store.read_bytes()
    with pytest.raises(InputError, match=words), opener(store):
        pass
    assert (store.read_bytes(), list(store.parent.iterdir())) == (before, [store])


def test_a_reader_creates_nothing_and_needs_no_right_to_write(store):
    with pytest.raises(InputError, match="does not exist"), open_reader(store.with_name("other.db")):
        pass
    store.chmod(0o444)
    store.parent.chmod(0o555)
    try:
        assert results(store)
        assert list(store.parent.iterdir()) == [store]
    finally:
        store.parent.chmod(0o755)


def test_a_store_whose_writer_died_within_a_commit_is_as_it_was_before(store):
    spill = (
        "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('PRAGMA cache_size = 1');"
        "c.execute('UPDATE details SET content = hex(zeroblob(50000))'); os._exit(0)"
    )
    before = repr(results(store))
    subprocess.run([sys.executable, "-c", spill, store], check=True)
    torn = store.read_bytes()
    assert torn != FORMAT_1.read_bytes()
    assert (repr(results(store)), store.read_bytes()) == (before, torn)
    with open_writer(store):
        assert repr(results(store)) == before


def test_a_case_is_saved_once_and_nan_is_the_worst_figure(tmp_path):
    with open_writer(tmp_path / "s.db") as writer:
        pair = Pair("c\udcff", "'); DROP TABLE runs; --", "", "", "", "", "", {})
        run = writer.begin(Run("a", "c", ""), [BankRecord("b", "b", "")], [pair])
        writer.plan(run, [PlannedCase(1, name, "b") for name in "xyz"])
        ended = [
            EndedCase(planned, CaseResult(planned.id, "fail", "native", implementation={"rrmse": value}))
            for planned, value in zip(
                history.pending(writer, run, 0, 9), (1, math.nan, math.inf), strict=True
            )
        ]
        writer.save(run, ended + ended)
        assert [(each.kernel, each.failed, each.pending) for each in writer.pairs(run)] == [
            (pair.kernel, 3, 0)
        ]
    assert rows(tmp_path / "s.db", "SELECT value, worst FROM figures") == [(None, 2)]


def test_the_store_imports_no_torch():
    code = "import sys, kernelproof._store.writer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

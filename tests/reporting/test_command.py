"""The exit status, the store's safety, and runs that must not read as a pass."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelproof._results.json_report import to_json
from kernelproof._store.reader import open_reader
from kernelproof._store.writer import open_writer
from support.reports import Case, Outcome, all_formats, command, night, output_options


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


def edit(store, sql):
    with closing(sqlite3.connect(store)) as connection, connection:
        connection.execute(sql)


@pytest.mark.parametrize(
    ("outcome", "named", "status", "verdict", "marks"),
    [
        (Outcome(), [], 0, "pass", (0, 0)),
        (Outcome([Case(0), Case(1, "fail")]), [], 1, "fail", (1, 0)),
        (Outcome([Case(0, "error")]), [], 1, "fail", (0, 1)),
        (Outcome([Case(0, "fail", known=True)]), [], 0, "pass", (0, 0)),
        (Outcome([], reason="no GPU"), [], 3, "no-evidence", (0, 1)),
        (Outcome([Case(0, "skipped")]), [], 3, "no-evidence", (0, 1)),
        (Outcome([Case("edges")], reason="only a probe ran"), [], 3, "no-evidence", (0, 1)),
        (Outcome(), ["absent"], 3, "no-evidence", (0, 1)),
    ],
)
def test_every_format_agrees_with_the_exit_status(store, outcome, named, status, verdict, marks):
    night(store, "1", outcome, named={"contracts": named, "kernels": []})
    code, out = all_formats(store)
    root = ElementTree.fromstring(out["junit"])
    assert (code, json.loads(out["json"])["verdict"]) == (status, verdict)
    assert (int(root.get("failures")), int(root.get("errors"))) == marks
    assert (len(root.findall(".//failure")), len(root.findall(".//error"))) == marks
    assert ("Passed" in out["markdown"], "Passed" in out["html"]) == (status == 0, status == 0)


@pytest.mark.parametrize("cases", [[Case(0), Case(1, None)], [Case(0)], [Case(0, None)]])
def test_an_unfinished_run_never_reads_as_a_pass(store, cases, capsys):
    night(store, "1", Outcome([Case(0, "fail")]), Outcome(kernel="other"))
    night(store, "2", Outcome(cases), Outcome(kernel="other"), finished=False)
    code, out = all_formats(store)
    content, pending = json.loads(out["json"]), sum(case.verdict is None for case in cases)
    assert (code, content["verdict"], content["run"]["finished"]) == (3, "unfinished", False)
    assert [result["verdict"] for result in content["results"]] == ["skipped", "skipped"]
    assert content["counts"]["pending"] == content["results"][0]["pending"] == pending
    assert len(content["results"][0]["cases"]) == len(cases) - pending
    assert {each["kind"] for each in content["changes"]} <= {"not-retried"}  # not fixed, nor no longer run
    assert all(suite.get("errors") == "1" for suite in ElementTree.fromstring(out["junit"]))
    assert "Unfinished" in out["markdown"].splitlines()[0] and "| pass |" not in out["markdown"]
    assert "<h1>Unfinished" in out["html"] and 'class="tag good"' not in out["html"]
    assert command("--store", store) == 3
    assert "To resume it: kernelproof campaign nightly --run-id 2" in capsys.readouterr().out


def test_a_failure_shows_before_the_run_ends(store):
    night(store, "1", Outcome([Case(0, "fail"), Case(1, None)]), finished=False)
    code, out = all_formats(store)
    assert code == 1 and "Failed, and unfinished" in out["html"]
    assert json.loads(out["json"])["results"][0]["verdict"] == "fail"


def test_the_json_holds_that_of_check(store):
    night(store, "1", Outcome([Case(0, error=0), Case(1, "fail", float("nan")), Case(2, "skipped")]))
    with open_reader(store) as reader:
        run = reader.run(None)
        (expected,) = json.loads(to_json([reader.result(run, *reader.pairs(run))], []))["results"]
    content = json.loads(all_formats(store)[1]["json"], parse_constant=pytest.fail)
    assert (content["format"], content["results"]) == (1, [expected | {"pending": 0}])


def test_the_json_keeps_every_field_of_format_1(store):
    def fields(value, prefix=""):
        if isinstance(value, list):
            return {name for each in value for name in fields(each, prefix)}
        items = value.items() if isinstance(value, dict) else ()
        return {prefix} | {name for key, each in items for name in fields(each, f"{prefix}.{key}")}

    night(store, "1", Outcome())
    night(store, "2", Outcome([Case(0, "fail", 1e-3)]))
    sample = json.loads(Path(__file__).with_name("format-1.json").read_text())
    assert fields(sample) <= fields(json.loads(all_formats(store)[1]["json"]))


def test_markdown_has_the_figures_and_the_hardware(store):
    night(store, "1", Outcome([Case(0, error=1e-4), Case(1, error=2e-4), Case("edges", error=0.5)]))
    text = all_formats(store)[1]["markdown"]
    assert (
        "| 3 of 3 | `cuda:0` |  | 0 | RRMSE 2e-4 (limit 5e-4); cosine 0.99999998 (at least 0.99999); " in text
    )
    assert "| RRMSE 0.026 (limit 0.03) |" in text
    assert "Test GPU" in text and "torch 2.11.0" in text


def test_markdown_fits_a_comment(store):
    bad = [Case(0, "fail", message="long " * 999), Case(1, "skipped", message="why " * 999)]
    night(store, "1", *(Outcome(bad, kernel=f"kernel{i}" * 9) for i in range(200)))
    text = all_formats(store)[1]["markdown"]
    assert len(text) < 65536 and "more items" in text


def test_it_reads_while_a_run_holds_a_transaction(store):
    night(store, "1", Outcome([Case(0), Case(1, None)]), finished=False)
    with open_writer(store) as writer, writer.transaction():
        writer.query("UPDATE runs SET ended = started")
        assert command("--store", store) == 3


def test_it_leaves_the_store_as_it_was_and_imports_no_torch(store):
    night(store, "1", Outcome())
    before = store.read_bytes(), store.stat().st_mtime_ns
    words = ["-X", "importtime", "-m", "kernelproof", "report", "--store", store]
    words += [*output_options(store.parent), "--json", "/dev/stdout"]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "jinja2" in imported and "torch" not in imported
    assert json.loads(done.stdout)["verdict"] == "pass"
    assert (store.read_bytes(), store.stat().st_mtime_ns) == before
    assert [path.name for path in store.parent.glob("store*")] == ["store.db"]


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("notes"), "not a kernelproof store"),
        (lambda path: os.truncate(path, 9000), "damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"TABLE runs", b"TABL\xc5 runs")),
            "damaged",
        ),
        (lambda path: edit(path, "PRAGMA user_version = 99"), "newer kernelproof"),
        (lambda path: edit(path, "UPDATE details SET content = '{'"), "damaged"),
        (lambda path: edit(path, "UPDATE details SET content = '{}'"), "damaged"),
        (lambda path: edit(path, "UPDATE runs SET named = '{}'"), "damaged"),
        (lambda path: edit(path, "DELETE FROM details WHERE number = 2"), "do not add up"),
    ],
)
def test_an_unsound_store_gets_one_line_and_is_left_alone(store, harm, cause, capsys):
    night(store, "1", Outcome([Case(0), Case(1, "fail")]))
    harm(store)
    before = {path: path.read_bytes() for path in store.parent.iterdir()}
    assert command("--store", store, *output_options(store.parent)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in store.parent.iterdir()} == before


def test_an_unknown_run_is_named(store, capsys):
    night(store, "monday", Outcome())
    assert command("--store", store, "--run-id", "mondy") == 2
    assert "its only one is monday" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    ["store.db", "store.db-journal", "link", "hard", "other.db", "first", "missing/out", ".", "x" * 300],
)
def test_a_bad_output_is_refused_before_any_is_written(store, name):
    folder = store.parent
    for path in (store, folder / "other.db"):
        night(path, "1", Outcome())
    (folder / "link").symlink_to(store)
    os.link(store, folder / "hard")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert command("--store", store, "--json", folder / "first", "--html", folder / name) == 2
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

"""A report in all four formats over a year of nights: `python benchmarks/report.py [FOLDER]`.

The store takes about 600 MB. It is kept if a folder is given.
"""

import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.reports import MATRICES, RANKS, Case, Outcome, night, output_options

NIGHTS, RESULTS, BANK_CASES, PROBES = 365, 80, 20, 15
TARGET = 10


def outcomes(number: int, verdict: str = "pass", scale: float = 1) -> list[Outcome]:
    rng, made = random.Random(number), []
    for i in range(RESULTS):
        units = RANKS if i < RESULTS // 2 else MATRICES
        places = [(number * BANK_CASES + j) * 283 % len(units) for j in range(BANK_CASES)]
        cases = [
            Case(at, verdict, scale * rng.uniform(2e-5, 2e-4), rng.uniform(0.025, 0.027)) for at in places
        ]
        cases += [Case(f"p{j}", verdict, scale * 1e-4) for j in range(PROBES)]
        made.append(Outcome(cases, f"contract_{i // 4}", f"kernel_{i % 4}", units=units))
    return made


def copy_night(db: sqlite3.Connection, number: int) -> None:
    """The first night again, on the next units. The writer would take minutes over a year."""
    results, cases = (number - 1) * RESULTS, (number - 1) * RESULTS * (BANK_CASES + PROBES)
    first = f"WHERE number <= {RESULTS * (BANK_CASES + PROBES)}"
    step = (number - 1) * BANK_CASES * 283
    next_unit = (
        f"iif(unit <= {len(RANKS)}, 1 + (unit - 1 + {step}) % {len(RANKS)}, "
        f"{len(RANKS)} + 1 + (unit - 1 - {len(RANKS)} + {step}) % {len(MATRICES)})"
    )
    noise = f"(0.8 + (result * 7919 + {number}) * {number} * 104729 % 1009 / 2522.0)"
    copies = {
        "runs": ("WHERE number = 1", {"number": number, "id": f"'night-{number}'"}),
        "run_banks": ("WHERE run = 1", {"run": number}),
        "results": ("WHERE run = 1", {"number": f"number + {results}", "run": number}),
        "cases": (first, {"number": f"number + {cases}", "result": f"result + {results}", "unit": next_unit}),
        "details": (first, {"number": f"number + {cases}"}),
        "figures": (
            f"WHERE result <= {RESULTS}",
            {
                "result": f"result + {results}",
                "worst": f"worst + {cases}",
                "value": f"iif(kind = 'implementation' AND name = 'rrmse', value * {noise}, value)",
            },
        ),
    }
    for table, (where, changed) in copies.items():
        names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
        values = ", ".join(str(changed.get(name, name)) for name in names)
        db.execute(f"INSERT INTO {table} ({', '.join(names)}) SELECT {values} FROM {table} {where}")


def build(store: Path) -> None:
    night(store, "night-1", *outcomes(0))
    with closing(sqlite3.connect(store)) as db, db:
        for number in range(2, NIGHTS - 2):
            copy_night(db, number)
    night(store, "quiet", *outcomes(NIGHTS - 3))
    night(store, "jumping", *outcomes(NIGHTS - 2, scale=2.4))
    night(store, "failing", *outcomes(NIGHTS - 1, "fail"))


def measure(store: Path, run_id: str, status: int) -> None:
    arguments = ["report", "--store", store, "--run-id", run_id, *output_options(store.parent)]
    command = [sys.executable, "-X", "importtime", "-m", "kernelproof", *arguments]
    start, before = time.perf_counter(), os.times()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
    assert done.returncode == status, done.stderr[-2000:]
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    size = (store.parent / "report.html").stat().st_size / 1e6
    print(
        f"the {run_id} night: {seconds:.1f} s, {cpu:.1f} s of CPU time (target under {TARGET}); "
        f"a page of {size:.1f} MB; torch was not imported"
    )


def main(folder: Path) -> None:
    if not (store := folder / "year.db").exists():
        build(store)
    with closing(sqlite3.connect(store)) as db:
        runs, cases = db.execute("SELECT (SELECT count(*) FROM runs), count(*) FROM cases").fetchone()
    print(f"{runs} runs, {cases:,} cases, {store.stat().st_size / 1e6:.0f} MB, on {os.cpu_count()} cores")
    measure(store, "quiet", 0)
    measure(store, "jumping", 0)
    measure(store, "failing", 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))

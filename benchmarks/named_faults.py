"""Prints the diagnosis of each fault from a public bug report beside what is really wrong, to be compared.

    python benchmarks/named_faults.py [FILE] [--only NAME ...]

With a FILE, which registers its faults as those of tests/diagnosis/ do, it runs only that file's.
"""

import argparse
import runpy
import sys
import tempfile
import time
from pathlib import Path

from kernelproof._results.terminal import diagnosis_lines

TESTS = Path(__file__).parents[1] / "tests"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    sys.path.insert(0, str(TESTS))
    from diagnosis.reported_faults import FAULTS, load_all

    runpy.run_path(str(options.file)) if options.file else load_all()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only or FAULTS:
            fault, start = FAULTS[name], time.process_time()
            result = fault.result(Path(folder))
            print(f"{name} ({fault.report}): {fault.kernel.__doc__}")
            print(f"    verdict: {result.verdict}, after {time.process_time() - start:.1f} CPU seconds")
            for line in diagnosis_lines(result):
                print(f"    {line}", flush=True)


if __name__ == "__main__":
    main()

"""Prints the diagnosis of each fault from a public bug report beside what is really wrong, to be compared."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

from kernelproof._results.terminal import diagnosis_lines

TESTS = Path(__file__).parents[1] / "tests"


def main() -> None:
    sys.path.insert(0, str(TESTS))
    import_module("diagnosis.more_reported_faults")
    with tempfile.TemporaryDirectory() as folder:
        for name, fault in import_module("diagnosis.reported_faults").FAULTS.items():
            print(f"{name} ({fault.report}): {fault.kernel.__doc__}")
            for line in diagnosis_lines(fault.result(Path(folder))):
                print(f"    {line}", flush=True)


if __name__ == "__main__":
    main()

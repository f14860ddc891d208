"""Judges AITER's binaries in the emulator, and records them for `kernelproof list`.

    python tools/judge_binaries.py 'gemm_mxfp4@*' [--again]

A binary is recorded if it was seen to launch, and its contract passed or failed only as is known.
"""

import argparse
import time
from pathlib import Path
from unittest import mock

from kernelproof import amd
from kernelproof._execution.backends import in_this_process
from kernelproof._results import terminal
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from kernelproof._schema.choices import every_choice, matching_choices
from kernelproof._schema.judged_binaries import JudgedBinary, digest, read_judged, record_judged
from kernelproof.kernels._aiter.package import shipped
from kernelproof.kernels._registry import BUILTINS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="+")
    parser.add_argument("--bank")
    parser.add_argument("--again", action="store_true", help="also run those that are on record")
    given = parser.parse_args()
    done = set() if given.again else {each.contract for each in read_judged()}
    names = [name for each in given.patterns for name in matching_choices(each) if name not in done]
    root, failures = shipped("hsa"), 0
    with Runner(Options(given.bank), in_this_process({name: name for name in BUILTINS})) as runner:
        for name in (name for name in names if every_choice()[name].binaries):
            start = time.process_time()
            with mock.patch.object(amd, "launch", wraps=amd.launch) as launch:
                (result,) = runner.run(*select([name], []).pairs[0])
            launched = {Path(call.args[0]) for call in launch.call_args_list}
            unseen = set(every_choice()[name].binaries) - launched
            print(f"{result.status} {name}: {time.process_time() - start:.0f} CPU-seconds", flush=True)
            if unseen or result.status not in ("pass", "known"):
                failures += 1
                terminal.show([result], [f"{each} was never launched." for each in unseen])
                continue
            cases = str(result.count("pass", "fail"))
            for path in every_choice()[name].binaries:
                place = str(path.relative_to(root))
                record_judged(
                    JudgedBinary(place, digest(path), name, result.status, cases, str(result.ran_on))
                )
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())

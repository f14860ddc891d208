"""kernelproof dismiss"""

from pathlib import Path
from typing import Annotated

from typer import Option

from kernelproof._errors import InputError

_LONGEST_REASON = 300


def dismiss(
    store: Annotated[Path, Option("--store", metavar="DB", help="The store of a campaign.")],
    reason: Annotated[str, Option("--reason", metavar="TEXT", help="Why, for the readers of reports.")],
    run_id: Annotated[
        str | None, Option("--run-id", metavar="ID", help="A run of the campaign. Default: the last run.")
    ] = None,
    contract: Annotated[str | None, Option("--contract", metavar="C", help="Only of this contract.")] = None,
    kernel: Annotated[str | None, Option("--kernel", metavar="K", help="Only of this kernel.")] = None,
    case: Annotated[str | None, Option("--case", metavar="ID", help="Only this case.")] = None,
) -> None:
    """Set a campaign's unsettled failures aside, so that its later runs can pass without them."""
    from collections import Counter

    from kernelproof._campaigns.dismiss import choose
    from kernelproof._results.terminal import say
    from kernelproof._store.reader import open_reader
    from kernelproof._store.writer import open_writer
    from kernelproof._text import counted

    if not 0 < len(reason := reason.strip()) <= _LONGEST_REASON:
        raise InputError(f"--reason must say why, in 1 to {_LONGEST_REASON} characters")
    with open_reader(store) as reader:
        chosen = choose(reader, reader.run(run_id), contract, kernel, case)
    with open_writer(store) as writer:
        writer.dismiss([failure.number for failure in chosen], reason)
    for (its_contract, its_kernel), count in Counter((each.contract, each.kernel) for each in chosen).items():
        say(f"Dismissed {counted(count, 'failure')} of {its_contract} on {its_kernel}.")

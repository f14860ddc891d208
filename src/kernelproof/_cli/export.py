"""kernelproof export"""

from pathlib import Path
from typing import Annotated

from typer import Option

from kernelproof._errors import InputError
from kernelproof._results import files

from . import replay


def export(
    store: Annotated[Path, Option("--store", metavar="DB", help="The store of a campaign.")],
    out: Annotated[Path, Option("--out", metavar="FILE", help="The safetensors file to write.")],
    run_id: Annotated[str | None, Option("--run-id", metavar="ID", help="Default: the last run.")] = None,
    contract: Annotated[str | None, Option("--contract", metavar="C", help="Only of this contract.")] = None,
    kernel: Annotated[str | None, Option("--kernel", metavar="K", help="Only of this kernel.")] = None,
    case: Annotated[str | None, Option("--case", metavar="ID", help="Default: the first failure.")] = None,
    bank: Annotated[str | None, Option("--bank", metavar="B", help="Where the bank has moved to.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Save a campaign's failing case with its operands, for `replay` on any machine."""
    from kernelproof._campaigns.export import choose, rebuild
    from kernelproof._hunting import saved
    from kernelproof._results.terminal import say
    from kernelproof._store.reader import open_reader

    files.check_writable(out)
    with open_reader(store) as reader:
        stored = choose(reader, reader.run(run_id), contract, kernel, case)
    if out.is_file() and not force:
        raise InputError(f"{out} exists; --force replaces it")
    pair, result = stored.pair, stored.result
    content = saved.to_bytes(rebuild(stored, bank), pair.kernel, result.findings)
    files.write(out, content)
    say(f"{result.verdict} {result.id}: {pair.contract} on {pair.kernel}, in run {stored.run.id}")
    say(f"Saved {out} ({len(content):,} bytes).")
    say(f"repeat: {replay.command(out, pair.kernel, None, source=pair.contract_source)}")

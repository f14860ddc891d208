"""kernelproof vectors"""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof._errors import InputError
from kernelproof._results import files


def vectors(
    out: Annotated[
        Path | None, typer.Argument(metavar="[OUT]", help="The text file to write. Default: standard output.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it holds something else.")] = False,
) -> None:
    """Write golden vectors for the FP8 codecs, for tests in other languages."""
    from kernelproof import _vectors

    text = _vectors.vectors()
    if out is None:
        print(text, end="")
        return
    files.check_writable(out)
    if out.is_file() and not force and not _holds_vectors(out):
        raise InputError(f"{out} exists, and holds no vectors; pass --force to replace it")
    files.write(out, text.encode())
    print(f"Wrote {out}: {len(text.splitlines()) - 1} vectors")


def _holds_vectors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(20) in (b"", b"kernelproof-vectors ")

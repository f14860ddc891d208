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
    microscaling: Annotated[
        bool, typer.Option("--microscaling", help="Write those of FP4, FP6, MX and NVFP4 in place of FP8's.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it holds something else.")] = False,
) -> None:
    """Write golden vectors for the FP8 or microscaling formats, for tests in other languages."""
    from kernelproof import _mx_vectors, _vectors

    text = _mx_vectors.vectors() if microscaling else _vectors.vectors()
    if out is None:
        print(text, end="")
        return
    files.check_writable(out)
    if out.is_file() and not force and not _starts_as(out, text):
        raise InputError(f"{out} exists, and holds no vectors of this kind; pass --force to replace it")
    files.write(out, text.encode())
    print(f"Wrote {out}: {len(text.splitlines()) - 1} vectors")


def _starts_as(path: Path, text: str) -> bool:
    """Says whether a file is empty or has the same first word."""
    word = text[: text.index(" ") + 1].encode()
    with path.open("rb") as file:
        return file.read(len(word)) in (b"", word)

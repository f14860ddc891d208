"""kernelproof bank"""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof._errors import InputError
from kernelproof._results import files

from . import options

app = typer.Typer(help="Work with banks of weights.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def export(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The safetensors file to write.")],
    bank: options.Bank = None,
    layers: Annotated[int, typer.Option(min=1, max=10_000, help="How many layers, evenly spread.")] = 4,
    max_mb: Annotated[int, typer.Option(min=1, help="Rows are cut until the file is this small.")] = 32,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Write a small bank for a machine with no network. Use it there with --bank OUT."""
    from kernelproof._schema.project import chosen_bank
    from kernelproof.fixtures import _export
    from kernelproof.fixtures._locate import DEFAULT_BANK, open_bank

    files.check_writable(out)
    if out.exists() and not force:
        raise InputError(f"{out} exists; pass --force to replace it")
    source = open_bank(DEFAULT_BANK if (name := chosen_bank(bank)) is None else name)
    content = _export.export(source, layers, max_mb * 10**6)
    files.write(out, content)
    print(f"Wrote {out}: {len(content) / 1e6:.1f} MB from {source.origin}")

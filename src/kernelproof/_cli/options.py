"""The arguments that several subcommands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

TIMEOUT = 60.0  # as in the run loop's options, which are too heavy to import for `--help`
KERNEL_FORMS = "A built-in name, FILE.py:FUNCTION, MODULE:FUNCTION, or a program with its arguments."
Contracts = Annotated[
    list[str] | None,
    Argument(
        metavar="[CONTRACT]...",
        help="Names, TOML files or FILE.py:OPERATION. Default: the project's, or all.",
    ),
]
Kernels = Annotated[
    list[str] | None,
    Option("--kernel", metavar="K", help=f"{KERNEL_FORMS} Repeatable."),
]
Bank = Annotated[
    str | None, Option("--bank", metavar="B", help="A safetensors file or folder, a hub id, or `synthetic`.")
]
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="D",
        help="cpu, cuda, cuda:N, or an emulated gfx942 or gfx950. Default: a GPU if any.",
    ),
]
Cases = Annotated[int | None, Option("--cases", metavar="N", help="How many bank cases. Probes always run.")]
Seed = Annotated[
    int, Option("--seed", metavar="N", help="Another seed takes other weights and other probes.")
]
Json = Annotated[Path | None, Option("--json", metavar="OUT", help="Also write the results as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="OUT", help="Write one page.")]
Junit = Annotated[Path | None, Option("--junit", metavar="OUT", help="Write JUnit XML.")]
Markdown = Annotated[
    Path | None, Option("--markdown", metavar="OUT", help="Write Markdown for a pull request.")
]
Timeout = Annotated[
    float, Option("--timeout", metavar="SECONDS", help="How long one call of a kernel may take.")
]
Jobs = Annotated[
    int | None,
    Option("--jobs", metavar="N", help="How many cores to use. Default: those that memory allows."),
]
Large = Annotated[bool, Option("--large", help="Also try offsets past 2^31. Needs tens of GB of memory.")]

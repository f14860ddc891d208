"""kernelproof paired"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kernelproof._errors import InputError
from kernelproof._results import files

from . import options


def paired(
    control: Annotated[Path, Argument(metavar="CONTROL", help="The sample log of the run that you trust.")],
    candidate: Annotated[Path, Argument(metavar="CANDIDATE", help="That of the run under test.")],
    filter_name: Annotated[
        str | None, Option("--filter", metavar="NAME", help="Default: strict-match, or the only one.")
    ] = None,
    metric: Annotated[
        str | None, Option("--metric", metavar="NAME", help="Default: exact_match, acc, or the only one.")
    ] = None,
    limits: Annotated[
        Path | None, Option("--limits", metavar="FILE", help="A TOML file of limits, over the defaults.")
    ] = None,
    json: options.Json = None,
) -> None:
    """Compare two runs of lm-eval --log_samples, document by document.

    Exit status: 0 no difference or an improvement, 1 a regression, 2 bad input, 3 an invalid control or
    an inconclusive result.
    """
    from kernelproof._paired import output
    from kernelproof._paired.gate import compare
    from kernelproof._paired.limits import load_limits
    from kernelproof._results.terminal import say

    result = compare(control, candidate, load_limits(limits), filter_name, metric)
    if json:
        if os.path.exists(json) and any(
            each and json.samefile(each) for each in (control, candidate, limits)
        ):
            raise InputError(f"cannot write {json}: it is one of the inputs")
        files.check_writable(json)
    for line in output.figures(result):
        say(line)
    for notice in result.notices:
        say(notice, "yellow")
    say(output.headline(result), "bold red" if result.status else "green")
    if json:
        files.write(json, output.to_json(result).encode())
    raise Exit(result.status)

"""kernelproof hunt"""

import hashlib
import os
from pathlib import Path
from typing import Annotated

import typer

from kernelproof._errors import InputError
from kernelproof._results import files

from . import options, replay


def hunt(
    contract: Annotated[str, typer.Argument(metavar="CONTRACT", help="A built-in name or a TOML file.")],
    kernel: replay.Kernel,
    seconds: Annotated[
        float, typer.Option(metavar="N", help="How long to search. Shrinking may take as long again.")
    ] = 60.0,
    seed: Annotated[int, typer.Option(metavar="N", help="Another seed tries other cases.")] = 0,
    device: options.Device = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to save a failure. Default: a new name, here.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Search shapes and values for a failure, shrink it, and save it for `replay`.

    Exit status: 0 none was found, 1 one was, 2 bad input, 3 no evidence.
    """
    from kernelproof._hunting import saved, terminal
    from kernelproof._hunting.search import Hunt
    from kernelproof._hunting.target import open_target
    from kernelproof._results.terminal import say
    from kernelproof._running.options import Options
    from kernelproof._running.selection import select

    from .progress import progress

    if not 0 < seconds < 1e7:
        raise InputError("--seconds must be a positive number, below 1e7")
    chosen = Options(device=device, seed=seed, timeout=timeout)
    [(resolved, _)] = select([contract], [kernel]).pairs
    _check_free(out or Path(f"hunt-{resolved.name}"), force or not out)
    with open_target(resolved, kernel, chosen) as target:
        with progress(2) as update:
            search = Hunt(target, seconds, update)
            try:
                search.run(seed)
            except KeyboardInterrupt:  # a failure is saved as far as it has been shrunk
                if not search.failure:
                    raise
                target.runner.close()
        status = terminal.show_search(search)
        if failure := search.failure:
            content = saved.to_bytes(failure.prepared, kernel, failure.result.findings)
            # A file that is named after its content can replace only one with the same content.
            named = Path(f"hunt-{resolved.name}-{hashlib.sha256(content).hexdigest()[:12]}.safetensors")
            path = out if out and (force or not os.path.lexists(out)) else named
            files.write(path, content)
            failure.result.repeat = replay.command(path, kernel, device, timeout, resolved.source)
            terminal.show_case(failure.prepared, failure.result, target.tried)
            say(f"Saved {path} ({len(content):,} bytes).")
            target.runner.close()
            if not target.run(failure.prepared).findings:
                say("It passes in a fresh process: it rests on chance or on earlier calls.", "yellow")
    raise typer.Exit(status)


def _check_free(path: Path, may_exist: bool) -> None:
    if os.path.lexists(path) and not may_exist:
        raise InputError(f"{path} exists; pass --force to replace it")
    files.check_writable(path)

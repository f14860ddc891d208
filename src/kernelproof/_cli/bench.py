"""kernelproof bench"""

import json as json_module
from dataclasses import asdict
from typing import Annotated

import typer

from kernelproof._errors import InputError
from kernelproof._results import files

from . import options

_KIMI = ["kda_input", "latent_tail_bf16", "latent_tail_fp8", "mla_gate"]


def bench(
    contracts: Annotated[
        list[str] | None, typer.Argument(metavar="[CONTRACT]...", help="Default: the four Kimi-K3 contracts.")
    ] = None,
    kernels: options.Kernels = None,
    parent: Annotated[
        str | None, typer.Option(metavar="K", help="Time against this kernel, not the BF16 expression.")
    ] = None,
    bank: options.Bank = None,
    device: options.Device = None,
    cases: options.Cases = None,
    seed: options.Seed = 0,
    json: options.Json = None,
    timeout: options.Timeout = options.TIMEOUT,
) -> None:
    """Time kernels on a GPU against their parent and the read-only floor, once they pass their contract."""
    from kernelproof._execution.backends import in_processes
    from kernelproof._execution.names import is_program
    from kernelproof._measuring import require_hardware
    from kernelproof._measuring.comparison import Benchmark, compare, untimed
    from kernelproof._results import terminal
    from kernelproof._running.options import Options
    from kernelproof._running.runner import Runner
    from kernelproof._running.selection import HOLDS, NO_EVIDENCE, select
    from kernelproof._schema.project import chosen_bank
    from kernelproof.kernels._parents import PARENTS

    from .progress import progress

    require_hardware(device)
    selection = select(contracts or _KIMI, kernels or [])
    for kernel in (*selection.named_kernels, parent):
        if kernel and is_program(kernel):
            raise InputError(f"kernel {kernel} is a program, and only a Python function can be timed")
    for contract, _ in selection.pairs:
        if contract.operation.name not in PARENTS:
            raise InputError(
                f"{contract.name} has no parent to time against; bench takes {', '.join(PARENTS)}"
            )
    if parent:
        select(contracts or _KIMI, [parent])  # to refuse a wrong name before the run
    if json:
        files.check_writable(json)
    results, found = [], list[Benchmark]()
    settings = Options(chosen_bank(bank), device, cases, seed, timeout=timeout, known_failures=False)
    with Runner(settings, in_processes) as runner, progress(len(selection.pairs)) as update:
        runner.prepare(selection)
        for contract, chosen in selection.pairs:
            checked = runner.run(contract, chosen, update)
            results += checked
            found += compare(contract, checked, runner, parent)
    terminal.show(results, runner.notices)
    for line in (line for each in found for line in each.lines()):
        terminal.say(line)
    if json:
        content = {"format": 1, "notices": runner.notices, "results": [asdict(each) for each in found]}
        files.write(json, json_module.dumps(content, indent=1).encode())
    status, reason = selection.status(results)
    if status == HOLDS and (lack := untimed(found)):
        status, reason = NO_EVIDENCE, lack
    terminal.say(
        " ".join([reason, *settings.caveats(runner.bank)]),
        "green" if status == HOLDS else "bold red",
    )
    raise typer.Exit(status)

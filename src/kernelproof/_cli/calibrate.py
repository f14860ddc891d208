"""kernelproof calibrate"""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof._results import files

from . import options


def calibrate(
    bank: options.Bank = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="FILE.toml", help="Write what was found.")
    ] = None,
) -> None:
    """Measure how this device sums, so that a contract can name its accumulators."""
    from kernelproof._execution import machine
    from kernelproof._measuring import require_hardware
    from kernelproof._measuring.calibrate import measure, to_toml
    from kernelproof._running.options import Options
    from kernelproof._schema.project import chosen_bank
    from kernelproof.fixtures._locate import open_bank

    from .progress import progress

    if out:
        files.check_writable(out, ".toml")
    require_hardware(device)
    settings, source = Options(bank, machine.select_device(device), seed=seed), open_bank(chosen_bank(bank))
    assert settings.device
    with progress(1) as update:
        found = measure(source, settings.device, seed, update)
    environment = machine.describe(settings.device)
    print(f"{environment.device_name}, on {source.origin}")
    for name, measurement in found.items():
        model, share = measurement.fit(), measurement.share_of_default()
        print(
            f"  {name:18} rounding {model.rounding:4}  truncation {model.truncation:5}  "
            f"{'within' if share <= 1 else 'OUTSIDE'} the built-in {measurement.builtin} envelope "
            f"({share:.0%} of it)"
        )
    if out:
        files.write(out, to_toml(found, environment).encode())
        print(f'Name one in a contract beside the file: accumulator = "{out.name}:{next(iter(found))}"')
    if source.notice:
        print(source.notice)

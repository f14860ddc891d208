"""The `kernelproof` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import io
import os
import signal
import sys

import typer

from kernelproof import _earlier_results
from kernelproof._errors import InputError

from . import (
    bank,
    bench,
    calibrate,
    campaign,
    check,
    dismiss,
    doctor,
    export,
    hunt,
    listing,
    mutate,
    paired,
    record,
    replay,
    report,
    vectors,
)

app = typer.Typer(
    help="Check low-precision GPU kernels against bit-exact oracles on real weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(listing.list_builtins)
app.command()(check.check)
app.command()(record.record)
app.command()(doctor.doctor)
app.command()(mutate.mutate)
app.command()(hunt.hunt)
app.command()(replay.replay)
app.command()(campaign.campaign)
app.command()(report.report)
app.command()(export.export)
app.command()(dismiss.dismiss)
app.command()(paired.paired)
app.command()(calibrate.calibrate)
app.command()(bench.bench)
app.command()(vectors.vectors)
app.add_typer(bank.app, name="bank")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that workers are ended, as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name with an accent, in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.argv[1:2] != ["record"]:  # whose program keeps its own environment, options and files
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads ruin a busy machine
            _earlier_results.discard(sys.argv[1:], ("--json", "--html", "--junit", "--markdown"))
        app()
    except MemoryError as error:  # under `ulimit -v`, which a case's estimate does not look at
        print(f"error: out of memory: {error}", file=sys.stderr)
        sys.exit(2)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

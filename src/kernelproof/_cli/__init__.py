"""The `kernelproof` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import atexit
import gc
import io
import os
import signal
import sys
from importlib import import_module

import typer

from kernelproof import _earlier_results
from kernelproof._errors import InputError

from . import bank, listing

app = typer.Typer(
    help="Check low-precision GPU kernels against bit-exact oracles on real weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(listing.list_builtins)
# Each has the name of its module. `--help` lists them in this order.
_CHECKING = ("check", "record", "doctor", "mutate", "hunt", "replay")
_CAMPAIGNS = ("campaign", "report", "export", "dismiss")
_OTHERS = ("paired", "calibrate", "bench", "vectors")
for name in (*_CHECKING, *_CAMPAIGNS, *_OTHERS):
    app.command()(getattr(import_module(f"{__name__}.{name}"), name))
app.add_typer(bank.app, name="bank")


def _skip_last_collection() -> None:
    """Saves the time of collecting torch's objects at exit. Triton's must be, or nanobind reports leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    gc.set_threshold(10_000)  # or collections would take a third of the time of torch's import
    atexit.register(_skip_last_collection)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that workers are ended, as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name with an accent, in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.argv[1:2] != ["record"]:  # a recorded program keeps its own environment and files
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads ruin a busy machine
            _earlier_results.discard(sys.argv[1:], ("--json", "--html", "--junit", "--markdown"))
        app()
    except MemoryError as error:  # under `ulimit -v`, which a case's estimate does not look at
        print(f"error: out of memory: {error}", file=sys.stderr)
        sys.exit(2)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

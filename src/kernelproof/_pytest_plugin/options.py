"""The plugin's options. Each is `--kernelproof-NAME`, and also `--NAME` unless the project has that itself.

The short names are never registered, since a conftest that is read later may still define one.
"""

import re
from typing import Any

import pytest

from kernelproof import _earlier_results
from kernelproof._errors import InputError

PREFIX = "--kernelproof-"
_OPTIONS: dict[str, dict[str, Any]] = {
    "contract": {"action": "append", "metavar": "C", "help": "a built-in name or a file; repeatable"},
    "kernel": {
        "action": "append",
        "metavar": "K",
        "help": "a built-in name, FILE.py:FUNCTION, MODULE:FUNCTION or a program; repeatable",
    },
    "bank": {"metavar": "B", "help": "a safetensors file or folder, a hub id, or `synthetic`"},
    "device": {
        "metavar": "D",
        "help": "cpu, cuda, cuda:N, or an emulated gfx942 or gfx950 (default: a GPU if any)",
    },
    "cases": {"type": int, "metavar": "N", "help": "how many bank cases for each contract"},
    "seed": {
        "type": int,
        "default": 0,
        "metavar": "N",
        "help": "another seed takes other weights and probes",
    },
    "kernel-timeout": {"type": float, "metavar": "S", "help": "seconds that one call of a kernel may take"},
    "no-known-failures": {"action": "store_true", "help": "count known failures as failures"},
    "large": {"action": "store_true", "help": "also try offsets past 2^31; needs tens of GB of memory"},
    "jobs": {
        "type": int,
        "metavar": "N",
        "help": "how many cores to use (default: those that memory allows)",
    },
    "contract-json": {"metavar": "OUT", "help": "also write the results as JSON"},
}
# These have no short names, which other plugins are known to have.
REPORTS = {"markdown": "Markdown for a pull request", "junit": "JUnit XML", "html": "one page"}
TAKEN = pytest.StashKey[list[str]]()  # the short names that were given, but are the project's own


def register(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelproof", f"kernelproof ({PREFIX}NAME is also --NAME, where that is free)")
    for name, settings in _OPTIONS.items():
        group.addoption(PREFIX + name, **settings)
    for name, words in REPORTS.items():
        group.addoption(
            PREFIX + name, metavar="OUT", help=f"write {words}, with what the assertions found too"
        )


def lengthened(args: list[str], parser: pytest.Parser) -> list[str]:
    """Gives the command line, with the long name of each option that is ours."""
    groups = (parser._anonymous, *parser._groups)
    taken = {name for group in groups for option in group.options for name in option.names()}
    return [PREFIX + word[2:] if short_name(word) not in (None, *taken) else word for word in args]


def expand(config: pytest.Config, args: list[str], parser: pytest.Parser) -> None:
    args[:] = lengthened(args, parser)
    config.stash[TAKEN] = sorted(set(filter(None, map(short_name, args))))
    try:
        _earlier_results.discard(args, [PREFIX + name for name in ("contract-json", *REPORTS)])
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def short_name(word: str) -> str | None:
    name = word.partition("=")[0]
    return name if name.startswith("--") and name[2:] in _OPTIONS else None


def mentions(expression: str, marker: str) -> bool:
    """Says whether `-m` names the marker, other than to leave it out."""
    return marker in re.findall(r"[\w.:+-]+", re.sub(rf"\bnot\s+{marker}\b", "", expression))

"""Writing a report in the formats that were asked for."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from kernelproof._results import files

from .model import Report

_MODULES = {"json": "json_report", "html": "page", "junit": "junit", "markdown": "markdown"}


def write(report: Report, outputs: Mapping[str, Path]) -> None:
    for name, path in outputs.items():
        files.write(path, import_module(f"{__package__}.{_MODULES[name]}").render(report).encode())

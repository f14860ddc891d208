"""What AITER's C++ launchers of assembly do alike: read a table of binaries, pack arguments, and launch."""

import csv
import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from kernelproof import amd
from kernelproof.kernels._aiter import package
from kernelproof.kernels._aiter.target import require_disassembler
from kernelproof.kernels._registry import Unavailable

_PADDING = {"p1": "4x", "p2": "8x", "p3": "12x"}
_SCALARS = {"float": "f", "int": "i", "int32_t": "i", "unsigned int": "I", "uint32_t": "I"}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)


@dataclass(frozen=True)
class Row:
    """A binary in one of AITER's tables."""

    name: str  # of its kernel
    path: Path
    columns: dict[str, str]

    def number(self, column: str) -> int:
        return int(self.columns[column])


def table(architecture: str, *parts: str) -> list[Row]:
    """Reads the CSV file with this path under `hsa/ARCHITECTURE`. Its binaries lie beside it."""
    file = package.shipped("hsa", architecture, *parts)
    lines = [line for line in file.read_text().splitlines() if line.strip() and not line.startswith("#")]
    rows = ({key.strip(): text.strip() for key, text in row.items()} for row in csv.DictReader(lines))
    return [Row(row["knl_name"], file.parent / (row.get("co_name") or row["knl_file"]), row) for row in rows]


@dataclass(frozen=True)
class Launcher:
    """Launches binaries on the emulated GPU, with the arguments laid out as one of AITER's launchers does."""

    fields: tuple[str, ...]
    packing: struct.Struct
    known: frozenset[str]

    @classmethod
    def read(cls, source: str, known: Collection[str], struct_name: str = "KernelArgs") -> Self:
        """Reads the packed struct from a file under `csrc`, since it changes between versions.

        `known` names the fields of every known version. Any other field makes the kernel unavailable.
        """
        require_disassembler()
        file = package.shipped("csrc", *source.split("/"))
        declaration = rf"struct __attribute__\(\(packed\)\) {struct_name}\s*\{{(.*?)\}}"
        if not (found := re.search(declaration, _COMMENT.sub("", file.read_text()), re.S)):
            raise Unavailable(f"unknown AITER: its {file.name} has no struct {struct_name}")
        fields, codes, unknown = [], [], []
        for member in filter(None, map(str.strip, found[1].split(";"))):
            *words, name = member.replace("*", " * ").split()
            kind = " ".join(words)
            code = "Q" if "*" in words else _SCALARS.get(kind)
            if kind in _PADDING:
                codes.append(_PADDING[kind])
            elif code and name in known:
                fields.append(name)
                codes.append(code)
            else:
                unknown.append(f"{kind} {name}" if name in known else name)
        if unknown:
            raise Unavailable(f"unknown AITER: the assembly of its {file.name} takes {', '.join(unknown)}")
        return cls(tuple(fields), struct.Struct("<" + "".join(codes)), frozenset(known))

    def pack(self, **values: Tensor | float | None) -> bytes:
        """Gives the argument segment. A tensor stands for its address, and a field with no value is zero."""
        if strange := values.keys() - self.known:
            raise TypeError(f"the launcher has no field {', '.join(sorted(strange))}")
        given = (values.get(name) for name in self.fields)
        return self.packing.pack(*(x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in given))

    def launch(
        self,
        path: Path,
        name: str | None,
        grid: Sequence[int],
        threads: int,
        /,
        **values: Tensor | float | None,
    ) -> None:
        """Runs a binary's kernel on a grid of workgroups, with the values that this version takes."""
        amd.launch(path, name, grid, threads, self.pack(**values))

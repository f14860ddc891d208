"""Reading a code object: its memory image, its kernels and its source lines."""

import io
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import msgpack
import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from .errors import Unsupported

ARCHITECTURES = {0x4C: "gfx942", 0x4F: "gfx950"}  # by the low byte of the ELF header's flags
IMAGE_ADDRESS = 0x9100_0000_0000  # within the 48 bits that kernels keep, and where no tensor lies
_METADATA_NOTE = 32
_RELATIVE64 = 13
_ALLOCATED = 2


@dataclass(frozen=True)
class Argument:
    """Where one of a kernel's arguments lies in its argument segment."""

    offset: int
    size: int
    kind: str  # such as global_buffer, by_value or hidden_block_count_x


@dataclass(frozen=True)
class KernelDescriptor:
    """A kernel's metadata, and the fields of its descriptor as LLVM's AMDGPU guide lays them out."""

    name: str
    arguments: tuple[Argument, ...]
    argument_bytes: int
    most_threads: int
    dynamic_stack: bool
    lds_bytes: int
    scratch_bytes: int  # for each lane
    entry: int
    rsrc1: int
    rsrc2: int
    properties: int
    preload: int

    @property
    def explicit_arguments(self) -> list[Argument]:
        """Gives the arguments that the caller passes. The runtime fills in the hidden ones."""
        return [each for each in self.arguments if not each.kind.startswith("hidden")]


class CodeObject:
    """A linked ELF file for an AMD GPU, loaded as the runtime would load it."""

    def __init__(self, data: bytes) -> None:
        self.listing: str | None = None  # its assembly text, which stands in where there is no disassembler
        # Gives the file that a line of the line table is in now. `is_main` says that `path` was compiled,
        # and not included. A cached binary may name files that have since moved.
        self.current_file: Callable[[str, int, bool], str] = lambda path, line, is_main: path
        self.binary = data
        self._elf = elf = ELFFile(io.BytesIO(data))
        if elf["e_machine"] != "EM_AMDGPU" or elf["e_type"] != "ET_DYN":
            raise ValueError(
                f"this is no linked AMD GPU code object, but {elf['e_type']} for {elf['e_machine']}"
            )
        if (machine := elf["e_flags"] & 0xFF) not in ARCHITECTURES:
            raise Unsupported(
                f"the architecture {machine:#x}; it runs {' and '.join(ARCHITECTURES.values())}"
            )
        self.architecture = ARCHITECTURES[machine]
        sections = list(elf.iter_sections())  # once, since each pass parses all of their headers
        self.image = _load_image(sections)
        self.symbols = {
            symbol.name: range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
            for table in sections
            if table["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM")
            for symbol in table.iter_symbols()
        }
        self.kernels = {
            each[".name"]: self._kernel(each)
            for section in sections
            if section["sh_type"] == "SHT_NOTE"
            for note in section.iter_notes()
            if note["n_type"] == _METADATA_NOTE
            for each in msgpack.unpackb(note["n_desc"])["amdhsa.kernels"]
        }

    def kernel(self, name: str | None) -> KernelDescriptor:
        """Gives the named kernel, or the only one."""
        if name is None and len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        if name not in self.kernels:
            raise ValueError(f"the code object has no kernel {name!r}; it has {', '.join(self.kernels)}")
        return self.kernels[name]

    def source_line(self, address: int) -> str | None:
        """Gives FILE:LINE of an instruction, if the code object has a line table."""
        for addresses, path, line, is_main in self._line_table:
            if address in addresses:
                return f"{self.current_file(path, line, is_main)}:{line}" if line else None
        return None

    @cached_property
    def _line_table(self) -> list[tuple[range, str, int, bool]]:
        """Gives each run of addresses with its path and line, and whether that file was the one compiled."""
        if not self._elf.get_section_by_name(".debug_line"):
            return []
        dwarf, runs = self._elf.get_dwarf_info(), []
        for unit in dwarf.iter_CUs():
            table, main = dwarf.line_program_for_CU(unit), unit.get_top_DIE().get_full_path()
            for row, following in pairwise(entry.state for entry in table.get_entries() if entry.state):
                if not row.end_sequence:
                    path = _path(table.header, row.file)
                    runs.append((range(row.address, following.address), path, row.line, path == main))
        return runs

    def _kernel(self, metadata: dict[str, Any]) -> KernelDescriptor:
        descriptor = self.symbols[metadata[".symbol"]].start
        lds, scratch, entry, *flags = struct.unpack_from("<II8xq24xIIHH", self.image.data, descriptor)
        return KernelDescriptor(
            metadata[".name"],
            tuple(Argument(a[".offset"], a[".size"], a[".value_kind"]) for a in metadata.get(".args", ())),
            metadata[".kernarg_segment_size"],
            metadata[".max_flat_workgroup_size"],
            metadata.get(".uses_dynamic_stack", False),
            lds,
            scratch,
            descriptor + entry,
            *flags,
        )


@lru_cache(maxsize=256)
def load(data: bytes) -> CodeObject:
    try:
        return CodeObject(data)
    except ELFError as error:
        bundled = data.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"))
        cause = "it is a bundle, so compile it with --no-gpu-bundle-output" if bundled else error
        raise ValueError(f"this is no AMD GPU code object: {cause}") from None


def _load_image(sections: list[Any]) -> np.ndarray:
    """Gives the allocated sections at their addresses, relocated to IMAGE_ADDRESS."""
    allocated = [each for each in sections if each["sh_flags"] & _ALLOCATED]
    image = np.zeros(max(each["sh_addr"] + each["sh_size"] for each in allocated), np.uint8)
    for section in allocated:
        image[section["sh_addr"] :][: section["sh_size"]] = np.frombuffer(section.data(), np.uint8)
    for section in allocated:
        for each in section.iter_relocations() if section["sh_type"] == "SHT_RELA" else ():
            value = IMAGE_ADDRESS + each["r_addend"]
            if each["r_info_type"] != _RELATIVE64:
                symbol = sections[section["sh_link"]].get_symbol(each["r_info_sym"])
                if symbol["st_shndx"] == "SHN_UNDEF":
                    raise Unsupported(f"the undefined symbol {symbol.name}")
                value += symbol["st_value"]
            struct.pack_into("<Q", image.data, each["r_offset"], value)
    return image


def _path(header: Any, number: int) -> str:
    first = 0 if header["version"] >= 5 else 1  # DWARF 5 counts files and folders from 0
    file = header["file_entry"][number - first]
    folder = header["include_directory"][file.dir_index - first] if file.dir_index >= first else b""
    return os.fsdecode(os.path.join(folder, file.name))

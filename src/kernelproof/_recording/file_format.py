"""What the writer and the reader of a recorded call agree on. docs/files.md describes the file."""

import zlib
from collections.abc import Iterable
from typing import Any

FORMAT = 1
RECORD, CHECKSUM = "kernelproof.call", "kernelproof.crc32"  # the keys of the file's metadata


def checksum(record: str, buffers: Iterable[Any]) -> str:
    """Gives the CRC-32 of the record's text, and then of each tensor's bytes in the record's order."""
    crc = zlib.crc32(record.encode())
    for buffer in buffers:
        crc = zlib.crc32(buffer, crc)
    return f"{crc:08x}"

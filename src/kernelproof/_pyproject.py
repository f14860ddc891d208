"""Finding the pyproject.toml that asks for kernelproof. Every pytest run imports this, so it stays light."""

import json
import re
import tomllib
from pathlib import Path


def find_pyproject(folder: Path) -> Path | None:
    """Gives the nearest one with a [tool.kernelproof] table, from this folder up to its repository's top."""
    for each in (folder, *folder.parents):
        try:
            if (path := each / "pyproject.toml").is_file() and _asks(path.read_bytes()):
                return path
            if (each / ".git").exists():
                break
        except OSError:
            continue
    return None


def _asks(raw: bytes) -> bool:
    text = raw.decode(json.detect_encoding(raw), "replace").replace("\r\n", "\n").replace("\r", "\n")
    if "kernelproof" not in text:
        return False
    try:
        tool = tomllib.loads(text).get("tool")
    except (ValueError, RecursionError):  # whoever reads it in full says what is wrong
        return bool(re.search(r"^[ \t\[]*tool\.kernelproof\b", text, re.MULTILINE))
    return isinstance(tool, dict) and "kernelproof" in tool

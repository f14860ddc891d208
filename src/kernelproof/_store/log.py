"""Using SQLite's write-ahead log while a run saves cases, so that a commit need not wait for the disk."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

# The log needs memory that all the store's users share, which those on other machines cannot.
_LOCAL_DISKS = ("ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


@contextlib.contextmanager
def write_ahead(connection: sqlite3.Connection, path: Path) -> Iterator[None]:
    """Switches to the log and back. Either may fail while others use the store, which does no harm."""
    if _file_system(path) in _LOCAL_DISKS:
        with contextlib.suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA journal_mode = WAL")
    try:
        yield
    finally:
        for pragma in ("wal_checkpoint", "journal_mode = DELETE"):
            with contextlib.suppress(sqlite3.OperationalError):
                connection.execute(f"PRAGMA {pragma}").fetchall()


def _file_system(path: Path) -> str | None:
    try:
        mounts = [line.split() for line in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
    except OSError:
        return None
    kinds = {Path(place.replace("\\040", " ")): kind for _, place, kind, *_ in mounts}
    return next((kinds[folder] for folder in path.resolve().parents if folder in kinds), None)

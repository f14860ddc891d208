"""Opening a store, with one clear error for each way in which that can fail.

A store at rest is in SQLite's rollback mode: one file, which can be copied, or read in a read-only folder.
"""

import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from kernelproof._errors import InputError

_STEPS = ("schema.sql", "to_format_2.sql")  # each leads from one format to the next
FORMAT = len(_STEPS)
_APPLICATION = int.from_bytes(b"kprf")
_MAGIC = b"SQLite format 3\0"
_WAIT_SECONDS = 600
_CHECKED_BYTES = 1 << 26  # a reader checks the pages of a larger store only as it meets them


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens one unchanging view of a store, and creates none. Leave it soon, as a run may wait for it."""
    with ExitStack() as stack:
        stack.enter_context(_explained(path, "read"))
        if not path.exists():
            raise InputError(f"the store {path} does not exist")
        if _is_empty(path):
            raise InputError(f"{path} is empty: no campaign has written to it")
        connection = stack.enter_context(closing(_connect(path, "ro")))
        try:
            _begin(connection)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN):
                raise
            # A writer was killed. Mending what it left takes a write, so that is done on a copy.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
            for journal in _journals(path):
                shutil.copyfile(journal, f"{copy}-{journal.name.rpartition('-')[2]}")
            shutil.copyfile(path, copy)
            connection = stack.enter_context(closing(_connect(copy, "rw")))
            _begin(connection)
        if not _holds_tables(connection, path, thorough=path.stat().st_size <= _CHECKED_BYTES):
            raise InputError(f"{path} is empty: no campaign has written to it")
        for statement in _statements(_STEPS[_format(connection) :]):  # an older store is read as it is
            connection.execute(statement.replace("CREATE TABLE", "CREATE TEMP TABLE"))
        yield connection


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """Creates the store, or brings it to today's format. A file that is not a sound store is left alone."""
    with _explained(path, "write"):
        check_place(path)
        with closing(_connect(path, "rwc")) as connection:
            connection.execute("PRAGMA synchronous = NORMAL")
            with transaction(connection):
                _upgrade(connection, _format(connection) if _holds_tables(connection, path, True) else 0)
            yield connection


def check_place(path: Path) -> None:
    """Raises InputError unless a store may be written here, as far as that shows without opening it."""
    folder = path.resolve().parent
    with _explained(path, "write"):
        if not folder.is_dir():
            raise InputError(f"cannot write the store {path}: the folder {folder} does not exist")
        if path.exists():
            _is_empty(path)
        if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise InputError(f"cannot write the store {path}: it or its folder is read-only")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Makes the block's writes all or nothing. A transaction within another is part of it."""
    if connection.in_transaction:
        yield
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(address, uri=True, timeout=_WAIT_SECONDS, isolation_level=None)
    connection.row_factory = sqlite3.Row
    return connection


def _begin(connection: sqlite3.Connection) -> None:
    connection.execute("BEGIN")
    connection.execute("SELECT count(*) FROM sqlite_master").fetchone()


def _is_empty(path: Path) -> bool:
    """Says whether the file is empty, and refuses any but a store. SQLite would replay another's journal."""
    if not path.is_file():
        raise InputError(f"the store {path} is not a file")
    with path.open("rb") as file:
        header = file.read(100)
    if header and (not header.startswith(_MAGIC) or int.from_bytes(header[68:72]) != _APPLICATION):
        raise InputError(f"{path} is not a kernelproof store, or is damaged; it was left untouched")
    if header and not 0 < (found := int.from_bytes(header[60:64])) <= FORMAT:
        cause = "which needs a newer kernelproof" if found > FORMAT else "so it is damaged"
        raise InputError(f"the store {path} has format {found}, {cause}; it was left untouched")
    return not header


def _holds_tables(connection: sqlite3.Connection, path: Path, thorough: bool) -> bool:
    if not (found := _columns(connection)):
        return False
    with closing(sqlite3.connect(":memory:")) as model:
        model.executescript("".join(_statements(_STEPS[: _format(connection)])))
        lacking = _columns(model) - found
    problem = f"it lacks {'.'.join(min(lacking))}" if lacking else "ok"
    if path.stat().st_size % connection.execute("PRAGMA page_size").fetchone()[0] and not _journals(path):
        problem = "it ends within a page"  # SQLite would read zeros there
    if thorough and problem == "ok":
        problem = connection.execute("PRAGMA quick_check(1)").fetchone()[0].splitlines()[-1]
    if problem != "ok":
        raise InputError(f"the store {path} is damaged, and was left untouched: {problem}")
    return True


def _journals(path: Path) -> list[Path]:
    return [each for suffix in ("journal", "wal") if (each := Path(f"{path.resolve()}-{suffix}")).exists()]


def _columns(connection: sqlite3.Connection) -> set[tuple[str, str]]:
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_xinfo(t.name) c WHERE t.type = 'table'"
    return set(map(tuple, connection.execute(query)))


def _format(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(connection: sqlite3.Connection, found: int) -> None:
    if found == FORMAT:
        return
    for statement in _statements(_STEPS[found:]):  # executescript would end the transaction
        connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {_APPLICATION}")
    connection.execute(f"PRAGMA user_version = {FORMAT}")


def _statements(files: tuple[str, ...]) -> Iterator[str]:
    statement = ""
    for name in files:
        for line in Path(__file__).with_name(name).read_text().splitlines(keepends=True):
            if sqlite3.complete_statement(statement := statement + line):
                yield statement
                statement = ""


@contextmanager
def _explained(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, json.JSONDecodeError, UnicodeDecodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise InputError(f"the store {path} is damaged, and was left untouched: {error}") from None
        hint = "; is the disk full?" if code == sqlite3.SQLITE_IOERR and verb == "write" else ""
        raise InputError(f"cannot {verb} the store {path}: {error}{hint}") from None
    except PermissionError as error:
        raise InputError(f"cannot {verb} the store {path}: {error.strerror}") from None

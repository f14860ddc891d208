"""What a kernel's process imports, reads and maps, as seen from inside that process.

A footprint is a dictionary. A file's key is its path, relative to the kernel's folder if it lies there, and
its value is a digest. The key `import NAME` has the place where a top-level module is found, so that a
library that another one has come to shadow shows too.
"""

import hashlib
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

import kernelproof

from .user_kernels import package_of, search_folders, split

ABSENT = "absent"
WRITTEN = "written"  # by the kernel itself, so it is a log or a cache and no part of the kernel
IMPORT = "import "
# Where these are installed and not editable, their versions stand for their gigabytes of files.
_TOLD_BY_VERSION = ("torch", "triton", "nvidia", "numpy", "ml_dtypes")
_SYSTEM = (
    "/proc",
    "/sys",
    "/dev",
    "/etc",
    "/run",
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
)
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_EVENTS = {"open", "os.rename", "tempfile.mkdtemp", "subprocess.Popen"}


@dataclass(frozen=True)
class FootprintQuery:
    """Asks a worker what it has loaded since the last query, and for the present values of these keys."""

    keys: tuple[str, ...] = ()
    just_loaded: bool = False  # the kernel has been imported, and not yet called


def file_digest(path: str | Path) -> str:
    """Gives the digest of a file's content, or ABSENT if it is no file that can be read."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):  # reading a pipe would take the kernel's input
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ABSENT


def stamp(path: str) -> object:
    """Gives something that is quick to get, and that changes whenever the file does."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_ctime_ns
    return ABSENT


def is_system_file(path: str) -> bool:
    return any(path.startswith(f"{folder}/") for folder in _SYSTEM)


def has_changed(key: str, before: str, now: str, within_a_run: bool = False) -> bool:
    """Says whether a file differs. Within a run one may come or go, as a kernel's first build does."""
    excused = (WRITTEN, ABSENT) if within_a_run and not key.startswith(IMPORT) else (WRITTEN,)
    return before != now and before not in excused and now not in excused


class Footprint:
    """Watches this process from the first query on, so that only campaigns pay for it."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._root = ""
        self._ignored: dict[str, bool] = {}  # by folder; the innermost one decides
        self._search_path: list[str] = []
        self._stamps: dict[str, object] = {}  # by path: how the file stood when it was last digested
        self._written: set[str] = set()
        self._imports: set[str] = set()
        self._found: set[str] = set()  # the imports that have been reported
        self._arguments: dict[str, object] = {}  # of subprocesses, each with its stamp at their start
        self._mapped: set[str] = set()
        self._unreported: dict[str, str] = {}  # by path
        self._thread = threading.local()

    def report(self, asked: FootprintQuery) -> dict[str, str]:
        """Gives the footprint since the last query. The first query only starts the watch."""
        with self._unwatched():
            if not self._root:
                self._begin()
                return {}
            if asked.just_loaded and not self._search_path:
                self._search_path = list(sys.path)
            for path, before in self._arguments.items():
                if os.path.isfile(path):
                    (self._read if stamp(path) == before else self._write)(path)
            for path in _mapped_files() - self._mapped:
                self._read(path)
                self._mapped.add(path)
            unreported, self._unreported, self._arguments = self._unreported, {}, {}
            names = self._imports - self._found
            self._found |= names
            return {key: self._look_up(key) for key in (*asked.keys, *(IMPORT + name for name in names))} | {
                self._key(path): value for path, value in unreported.items() if self._is_kept(path, value)
            }

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Notes each import that is tried, as the first finder of modules, and finds none itself."""
        if path is None and name not in sys.stdlib_module_names:
            self._imports.add(name)
        with self._unwatched():
            for folder in _paths(path or ()):  # a submodule that is missing now may be there later
                self._read(os.path.abspath(os.path.join(folder, f"{name.rpartition('.')[2]}.py")))

    def _begin(self) -> None:
        place, _ = split(self._kernel)
        own = Path(kernelproof.__file__).parent
        root = package_of(Path(place).expanduser().absolute())[0] if place.endswith(".py") else None
        self._root = os.path.abspath(root or search_folders()[0]) if place else str(own.parent)
        installed = [*site.getsitepackages(), site.getusersitepackages()]
        compiled = os.environ.get("TRITON_CACHE_DIR") or os.path.join(
            os.environ.get("TRITON_HOME", Path.home()), ".triton", "cache"
        )
        ignored = [*_SYSTEM, sysconfig.get_path("stdlib"), str(own), compiled]
        ignored += [os.path.join(folder, name) for folder in installed for name in _TOLD_BY_VERSION]
        searched = [self._root, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        for is_ignored, folders in ((True, ignored), (False, [*installed, *searched, str(own / "kernels")])):
            for folder in folders:
                self._ignored |= dict.fromkeys(
                    (os.path.abspath(folder), os.path.realpath(folder)), is_ignored
                )
        self._mapped = _mapped_files()
        loaded = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        for path in (*loaded, *self._mapped):  # such as a torch that is built in place
            if (
                path
                and os.path.isabs(path)
                and (not path.startswith((*installed, f"{sys.base_prefix}/")) or str(own) in path)
            ):
                self._read(path)
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or getattr(self._thread, "unwatched", False):
            return
        with self._unwatched():
            if event == "subprocess.Popen":  # such as a compiler, with its sources and its output
                words = _paths(arguments[1] if isinstance(arguments[1], list | tuple) else arguments[1:2])
                folder = next(_paths(arguments[2:3]), "")
                for part in {part for word in words for part in (word, *word.split())}:
                    path = os.path.abspath(os.path.join(folder, part))
                    self._arguments.setdefault(path, stamp(path))
                return
            for path in map(
                os.path.abspath, _paths(arguments[1:2] if event == "os.rename" else arguments[:1])
            ):
                if event == "tempfile.mkdtemp":
                    self._ignored[path] = True
                elif event == "open" and not arguments[2] & _WRITING:
                    self._read(path)
                else:
                    self._write(path)

    def _read(self, path: str) -> None:
        """Digests a file as it is opened, since it may be edited before the next query."""
        if path.endswith(".pyc"):
            with suppress(ValueError):
                path = source_from_cache(path)
        if path in self._written or self._is_ignored(path):
            return
        if self._stamps.get(path) != (now := stamp(path)):
            self._stamps[path], self._unreported[path] = now, file_digest(path)

    def _write(self, path: str) -> None:
        if not self._is_ignored(path):
            self._written.add(path)
            self._unreported[path] = WRITTEN

    def _is_ignored(self, path: str) -> bool:
        if any(part in path for part in ("/__pycache__/", ".dist-info/", ".egg-info/")):
            return True
        while path not in self._ignored and (parent := os.path.dirname(path)) != path:
            path = parent
        return self._ignored.get(path, False)

    def _is_kept(self, path: str, value: str) -> bool:
        """Says whether a file counts. A temporary one does not, since its name is new in every process."""
        return value != WRITTEN or os.path.exists(path)

    def _key(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._root, ""))

    def _look_up(self, key: str) -> str:
        if not key.startswith(IMPORT):
            return file_digest(os.path.join(self._root, key))
        name = key.removeprefix(IMPORT)
        for finder in sys.meta_path:  # an editable install may have its own
            with suppress(Exception):
                if spec := finder.find_spec(name, self._search_path if finder is PathFinder else None):
                    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
                    return os.pathsep.join(dict.fromkeys(map(self._key, places)))
        return ABSENT

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        before, self._thread.unwatched = getattr(self._thread, "unwatched", False), True
        try:
            yield
        finally:
            self._thread.unwatched = before


def _paths(values: Iterable[object]) -> Iterator[str]:
    return (os.fsdecode(each) for each in values if isinstance(each, str | bytes | os.PathLike))


def _mapped_files() -> set[str]:
    """Gives the extension modules, shared libraries and other files that this process has in memory."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return set(filter(os.path.isfile, {line[line.index("/") :] for line in lines if " /" in line}))

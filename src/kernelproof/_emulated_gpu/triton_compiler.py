"""Telling a failure of Triton's compiler from one of the kernel.

LLVM raises no exception. On some errors it ends the process, which may be the user's pytest. On others, such
as inline assembly for another GPU, it prints a line and goes on, and Triton would cache a binary that lacks
part of the kernel. So a child process compiles into Triton's cache, and what it prints is read.
"""

import faulthandler
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import IO, Any, NoReturn
from unittest.mock import patch

from kernelproof._emulator.errors import EmulatorError
from kernelproof._process_endings import describe_exit

from .gpu import Gpu

_LLVM_ERROR = re.compile(r"^(?:error|LLVM ERROR): .*", re.MULTILINE)
_KEPT_CHARACTERS = 500  # of what the compiler printed


class CompilerError(RuntimeError):
    """Triton's compiler raised an exception that does not point into the kernel's source."""


class CompilerCrash(EmulatorError):
    """Triton's compiler crashed or printed an error, neither of which a wrapper can catch on a real GPU."""


class _CacheMiss(BaseException):
    pass


@contextmanager
def guarded(triton: ModuleType, gpu: Gpu) -> Iterator[None]:
    """Makes each compilation in the block raise one of the errors above, if the compiler fails."""
    original = triton.JITFunction._do_compile

    def do_compile(function: Any, *args: Any, **kwargs: Any) -> Any:
        failed = f"Triton's compiler failed on {function.__name__} for {gpu.architecture}"
        build = partial(original, function, *args, **kwargs)
        try:
            try:
                return _from_cache(build)
            except _CacheMiss:
                cause = _compile_in_child(build)
            if cause is None:
                return build()  # which finds it in the cache, or raises the exception that the child met
        except triton.TritonError:
            raise
        except Exception as error:
            raise CompilerError(f"{failed}: {error}") from error
        crash = CompilerCrash(f"{failed}: {cause}")
        gpu.error = gpu.error or crash
        raise crash

    with patch.object(triton.JITFunction, "_do_compile", do_compile):
        yield


def _from_cache(build: Callable[[], Any]) -> Any:
    from triton.backends.amd.compiler import HIPBackend

    # Triton asks for the stages only once it has found nothing in its cache.
    with patch.object(HIPBackend, "add_stages", side_effect=_CacheMiss):
        return build()


def _compile_in_child(build: Callable[[], Any]) -> str | None:
    """Gives the cause if the compiler crashed or printed an error, and None otherwise."""
    sys.stdout.flush()
    with tempfile.TemporaryFile() as log:
        with warnings.catch_warnings(action="ignore"):  # of threads, whose locks the compiler does not need
            child = os.fork()
        if child == 0:
            _child(build, log)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        printed = _read(log)
    if not status:
        sys.stderr.write(printed)
        return None
    if error := _LLVM_ERROR.search(printed):
        return error[0][:_KEPT_CHARACTERS]
    return f"it ended with {describe_exit(status)}: {printed.strip()[:_KEPT_CHARACTERS]}".removesuffix(": ")


def _child(build: Callable[[], Any], log: IO[bytes]) -> NoReturn:
    """Compiles with standard error in the log. After an LLVM error, it ends before a binary is cached."""
    try:
        from triton.backends.amd.compiler import HIPBackend

        make_amdgcn = HIPBackend.make_amdgcn

        def checked(*args: Any) -> Any:
            start = len(_read(log))  # MLIR, which has run by now, prints errors from which it recovers
            assembly = make_amdgcn(*args)
            if _LLVM_ERROR.search(_read(log), start):
                os._exit(1)
            return assembly

        faulthandler.disable()
        os.dup2(log.fileno(), 2)
        HIPBackend.make_amdgcn = staticmethod(checked)
        build()
        sys.stdout.flush()  # for tl.static_print
    except BaseException:
        log.truncate(0)  # the parent will print it all again
    finally:
        os._exit(0)


def _read(log: IO[bytes]) -> str:
    """Gives all of the log, and leaves its position, which is that of the child's standard error too."""
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")

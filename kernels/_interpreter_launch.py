"""Make an interpreted launch take its arguments as a GPU's does, run quickly, and report its work."""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import triton.language as tl
from triton.runtime import autotuner, interpreter, jit

from kernelproof.kernels._interpreter_shapes import CONSTRUCTORS

_builder = interpreter.interpreter_builder
_patch_language = interpreter._patch_lang
_convert_argument = interpreter._implicit_cvt
_numpy_dtype = interpreter._get_np_dtype


class _Watch(Protocol):
    def start_launch(self) -> None: ...
    def start_program(self, programs: int) -> None: ...
    def count_operation(self, elements: int) -> None: ...


def _scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(getattr(_builder, f"get_{dtype.name}")(value), dtype)


def _argument(value: Any) -> Any:
    if isinstance(value, bool):
        return _scalar(value, tl.int1)
    return _scalar(value, tl.float32) if isinstance(value, float) else _convert_argument(value)


def _as_annotated(value: Any, parameter: inspect.Parameter) -> Any:
    """Give a number the type that its parameter declares, such as `tl.int64` or `tl.float64`."""
    declared = jit._normalize_ty(parameter.annotation)
    if isinstance(value, int | float) and declared in ("i64", "u64", "fp16", "bf16", "fp64"):
        return _scalar(value, tl.str_to_ty(declared, None))
    return value


@contextmanager
def _language_patched_once() -> Iterator[None]:
    """Triton would patch the whole language again at each call of a device function, `tl.sum` included."""
    scope = _patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    # Triton 3.6 fails on a run-time `range` under NumPy 2.4, and knows no FNUZ types.
    scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    to_ir = tl.dtype.to_ir
    scope.set_attr(
        tl.dtype, "to_ir", lambda dtype, builder: dtype if dtype.is_fp8() else to_ir(dtype, builder)
    )
    scope.set_attr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    for kind, constructor in CONSTRUCTORS.items():
        scope.set_attr(kind, "__init__", constructor)
    try:
        yield
    finally:
        scope.restore()


def correct(watches: Sequence[_Watch]) -> None:
    """Patch the launch. Whatever `watches` holds at the time is told of launches, programs and operations."""
    run, set_grid_idx = interpreter.GridExecutor.__call__, _builder.set_grid_idx

    def launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        for watch in watches:
            watch.start_launch()
        parameters = inspect.signature(executor.fn).parameters
        args = (*map(_as_annotated, args, parameters.values()), *args[len(parameters) :])
        kwargs |= {name: _as_annotated(kwargs[name], parameters[name]) for name in kwargs.keys() & parameters}
        # Overflow and NaN are ordinary values on a GPU.
        with np.errstate(all="ignore"), warnings.catch_warnings(), _language_patched_once():
            warnings.simplefilter("ignore", RuntimeWarning)
            run(executor, *args, **kwargs)

    def start_program(*index: int) -> None:
        set_grid_idx(*index)
        for watch in watches:
            watch.start_program(math.prod(map(int, _builder.grid_dim)))

    def count_operation(result: Any) -> None:
        for watch in watches:
            watch.count_operation(result.data.size)

    interpreter.GridExecutor.__call__ = launch
    _builder.set_grid_idx = start_program
    interpreter.TensorHandle.__post_init__ = count_operation
    interpreter._implicit_cvt = _argument
    scalar_dtype = functools.cache(_numpy_dtype)
    interpreter._get_np_dtype = lambda t: np.dtype(np.uint64) if t.scalar.is_ptr() else scalar_dtype(t.scalar)
    # The overflow checks repeat integer arithmetic in 64 bits, for assertions that only debug builds keep.
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
    # There is nothing to time: all of an autotuner's configurations tie, and the first is taken.
    autotuner.Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]

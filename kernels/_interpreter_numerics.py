"""Give the interpreter's operations a GPU's results.

As it ships, it truncates to BF16, computes on the bit patterns of BF16 and FP8, and gets FP8's ties,
subnormals, saturation and NaN wrong.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kernelproof.kernels._interpreter_floats import FLOATS, STORED_AS_BITS, pack, round_to_odd, unpack


def _is_bits(handle: TensorHandle) -> bool:
    return handle.dtype.scalar.name in STORED_AS_BITS


def _values(handle: TensorHandle) -> np.ndarray:
    return unpack(handle.data, handle.dtype.scalar.name)


def _rounded(values: np.ndarray, dtype: tl.dtype, *, toward_zero: bool = False) -> TensorHandle:
    return TensorHandle(pack(values, dtype.scalar.name, toward_zero=toward_zero), dtype.scalar)


def _widened(handle: TensorHandle) -> TensorHandle:
    return TensorHandle(_values(handle), tl.float32) if _is_bits(handle) else handle


class _Builder(InterpreterBuilder):
    def get_bf16(self, value: float) -> TensorHandle:
        return _rounded(np.array([value], np.float32), tl.bfloat16)

    def cast_impl(self, src: TensorHandle, dst_type: tl.dtype) -> TensorHandle:
        if dst_type.scalar.name in STORED_AS_BITS:
            return _rounded(_values(src), dst_type)
        return super().cast_impl(_widened(src), dst_type)

    def create_fp_to_fp(self, src: TensorHandle, dst_type: tl.dtype, rounding_mode: Any) -> TensorHandle:
        if src.dtype.scalar.name in FLOATS and dst_type.scalar.name in FLOATS:
            return _rounded(_values(src), dst_type, toward_zero=rounding_mode == ir.ROUNDING_MODE.RTZ)
        return super().create_fp_to_fp(src, dst_type, rounding_mode)

    def unary_op(self, arg: TensorHandle, op: Callable) -> TensorHandle:
        return _rounded(op(_values(arg)), arg.dtype) if _is_bits(arg) else super().unary_op(arg, op)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Callable) -> TensorHandle:
        result = super().binary_op(_widened(lhs), _widened(rhs), op)
        if result.data.dtype == np.bool_:
            # Triton labels a comparison with the type of its operands.
            result.dtype = tl.int1
            return result
        return _rounded(result.data, lhs.dtype) if _is_bits(lhs) else result

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, arg: TensorHandle, lo: TensorHandle, hi: TensorHandle, nans: Any) -> TensorHandle:
        if nans == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(arg, lo), hi)
        return self.create_minimumf(self.create_maximumf(arg, lo), hi)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        if z.dtype.scalar == tl.float64:
            return super().create_fma(x, y, z)
        # The product is exact in float64, and Knuth's two-sum recovers what the addition loses.
        product, addend = _values(x).astype(np.float64) * _values(y), _values(z)
        total = product + addend
        addend_part = total - product
        error = (product - (total - addend_part)) + (addend - addend_part)
        return _rounded(round_to_odd(total, error), z.dtype)

    def create_dot(self, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return super().create_dot(_widened(a), _widened(b), *rest)


def _tensor(handle: TensorHandle, like: tl.tensor) -> tl.tensor:
    return tl.tensor(handle, tl.block_type(handle.dtype, like.type.shape) if like.shape else handle.dtype)


class _Reduce(interpreter.ReduceOps):
    def min_max(
        self, input: tl.tensor, val_reduce_op: Callable, idx_reduce_op: Callable | None = None
    ) -> Any:
        if not _is_bits(input.handle):
            return super().min_max(input, val_reduce_op, idx_reduce_op)
        found = super().min_max(_tensor(_widened(input.handle), input), val_reduce_op, idx_reduce_op)
        value = found[0] if idx_reduce_op else found
        value = _tensor(_rounded(value.handle.data, input.dtype), value)
        return (value, found[1]) if idx_reduce_op else value

    def generic_reduce(self, input: tuple[tl.tensor, ...]) -> Any:
        if self.combine_fn is not tl.standard._xor_combine:
            return super().generic_reduce(input)
        # `tl.flip` and `tl.sort` rest on this, which Triton would do one element at a time.
        data = np.bitwise_xor.reduce(input[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(data, input[0].dtype)

    def sum(self, input: tl.tensor) -> tl.tensor:
        if not _is_bits(input.handle):
            return super().sum(input)
        # A tree that rounds at every node, as a GPU's does. Every size is a power of two.
        data, name = input.handle.data, input.dtype.name
        for axis in range(data.ndim) if self.axis is None else [self.axis]:
            while data.shape[axis] > 1:
                data = pack(np.add(*np.split(unpack(data, name), 2, axis)), name)
        return self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), input.dtype)


class _Scan(interpreter.ScanOps):
    def cumsum(self, input: tl.tensor) -> list[tl.tensor]:
        return self._narrow(np.add, input) if _is_bits(input.handle) else super().cumsum(input)

    def cumprod(self, input: tl.tensor) -> list[tl.tensor]:
        return self._narrow(np.multiply, input) if _is_bits(input.handle) else super().cumprod(input)

    def _narrow(self, op: np.ufunc, input: tl.tensor) -> list[tl.tensor]:
        data = input.handle.data
        scanned = op.accumulate(data.view(FLOATS[input.dtype.name]), axis=self.axis)
        return [self.to_tensor(scanned.view(data.dtype), input.dtype)]


def correct() -> None:
    # Triton has handed its one builder around already, so that object changes class.
    interpreter.interpreter_builder.__class__ = _Builder
    interpreter.ReduceOps = _Reduce
    interpreter.ScanOps = _Scan

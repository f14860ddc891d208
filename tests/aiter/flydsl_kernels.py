"""A user's own FlyDSL kernel, which imports FlyDSL only when this module is imported."""

import flydsl.compiler as flyc
import flydsl.expr as fx


@flyc.kernel
def _scale(x: fx.Tensor, out: fx.Tensor, factor: fx.Float32):
    index = fx.block_idx.x * 64 + fx.thread_idx.x
    out[index] = x[index] * factor


@flyc.jit
def scale(x: fx.Tensor, out: fx.Tensor, factor: fx.Float32, workgroups: fx.Int32):
    _scale(x, out, factor).launch(grid=(workgroups, 1, 1), block=(64, 1, 1))


@flyc.jit
def scale_twice(x: fx.Tensor, out: fx.Tensor, workgroups: fx.Int32):
    _scale(x, out, fx.Float32(2.0)).launch(grid=(workgroups, 1, 1), block=(64, 1, 1))
    _scale(out, out, fx.Float32(3.0)).launch(grid=(1, 1, 1), block=(64, 1, 1))

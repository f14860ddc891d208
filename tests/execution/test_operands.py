"""What a job holds reaches the kernel as it is, and all that the kernel gives comes back."""

import socket

import ml_dtypes
import numpy as np
import pytest
import torch

from kernelproof._execution import channel
from kernelproof._execution.buffers import call_plainly
from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._model.job import Job
from kernelproof.kernels._registry import Request

X = np.arange(12, dtype=np.float32).reshape(3, 4)
DTYPES = [
    *["?", "i1", "i2", "i4", "i8", "u1", "f2", "f8", "c8"],
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e8m0fnu,
]


def outcome_of(kernel, arguments, **keys):
    """The job goes through a worker's channel, and has every check of behaviour."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel.send(ours, Job(arguments, views=True, broadcasts=True, other_contents=arguments, **keys))
        job = channel.receive(theirs)
    executor = LocalExecutor(kernel, "cpu")
    executor.load(Request("any", "e4m3fn", None, ()))
    executor.submit(job)
    return executor.collect()


def outputs_of(kernel, arguments, **keys):
    outcome = outcome_of(kernel, arguments, **keys)
    assert (outcome.status, outcome.message, outcome.violations) == ("done", "", [])
    (run,) = outcome.runs
    return run.outputs


def add_and_double(x, residual):
    residual += x
    return 2 * residual, residual


def test_the_outputs_are_the_results_and_then_the_operands_in_place():
    arguments, keys = {"x": X, "residual": X + 1}, {"in_place": ("residual",), "also_returns": True}
    wanted = [4 * X + 2, 2 * X + 1, 2 * X + 1]
    assert np.array_equal(outputs_of(add_and_double, arguments, **keys), wanted)
    assert np.array_equal(call_plainly(add_and_double, Job(arguments, **keys)), wanted)


def test_where_no_result_is_expected_what_is_returned_is_ignored():
    def swap(a, b):
        b += a
        a.neg_()
        return a, b, "anything"

    assert np.array_equal(outputs_of(swap, {"a": X, "b": X}, in_place=("b", "a")), [2 * X, -X])


def test_a_result_beside_an_operand_in_place_must_outlast_later_calls():
    kept = torch.empty(3, 4)
    executor = LocalExecutor(lambda x, residual: kept.copy_(residual.add_(x)), "cpu")
    executor.load(Request("any", "e4m3fn", None, ()))
    other = {"x": X + 1, "residual": -X}
    executor.submit(Job({"x": X, "residual": X}, ("residual",), also_returns=True, other_contents=other))
    assert executor.collect().violations == [("state", "a later call overwrote the result of an earlier one")]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_tensor_of_any_dtype_and_shape_goes_in_and_comes_back(dtype, shape):
    x = np.ones(shape, dtype)
    (got,) = outputs_of(lambda x, other: x.clone(), {"x": x, "other": X})
    assert (got.dtype, got.shape, got.tobytes()) == (x.dtype, x.shape, x.tobytes())


def test_plain_objects_reach_the_kernel_unchanged():
    plain = {"n": 3, "flag": True, "none": None, "mode": "tanh", "dtype": torch.half, "ragged": [1, (2, 3)]}

    def kernel(x, *rest):
        assert [(type(each), each) for each in rest] == [(type(each), each) for each in plain.values()]
        return x + 1

    assert np.array_equal(outputs_of(kernel, {"x": X} | plain), [X + 1])


def test_an_operand_named_out_is_like_any_other():
    def kernel(out, x):
        out.copy_(x)

    assert np.array_equal(outputs_of(kernel, {"out": 0 * X, "x": X}, in_place=("out",)), [X])
    assert outcome_of(kernel, {"out": 0 * X, "x": X}).violations == [("memory", "changed the input `out`")]


@pytest.mark.parametrize("view", [X.T, X[:, 1:3], X[:1, ::2], np.broadcast_to(X[:, :1], (3, 5))])
def test_a_view_keeps_its_strides(view):
    seen = []
    (got,) = outputs_of(lambda x: seen.append(x.stride()) or x + 1, {"x": view})
    assert seen[0] == tuple(each // 4 for each in view.strides)
    assert np.array_equal(got, view + 1)


def test_the_gaps_of_a_view_are_guarded():
    outcome = outcome_of(lambda x: x.as_strided((4,), (1,)).zero_(), {"x": X[:, :2]}, in_place=("x",))
    assert outcome.violations == [("memory", "wrote outside `x`")]

"""The calls that `assert_matches` takes, and the references on which it gives no evidence."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from matching.references import randn

from kernelproof.testing import assert_matches


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def swallowing(x):
    try:
        return torch.lgamma(x)
    except Exception:
        return x


def behind_its_back(x):
    y = x.float() * 2
    np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * y.numel()).from_address(y.data_ptr()))[:] = 1
    return y


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: torch.lgamma(x), r"aten\.lgamma.* in `torch\.lgamma\(x\)`"),
        (swallowing, r"aten\.lgamma"),
        (lambda x: x + torch.randn_like(x), r"aten\.randn_like"),
        (lambda x: torch.from_numpy(np.exp(x.float().numpy())), "a computation outside torch"),
        (lambda x: x.double() * 2, "float64"),
        (behind_its_back, "other code writes to a tensor"),
        (lambda x: torch.empty_like(x), "cannot be judged"),
        (lambda x: x * (x.exp().sum() / 3).item(), r"cannot be judged: `\(x.exp\(\).sum\(\) / 3\).item\(\)`"),
    ],
)
def test_a_reference_that_cannot_be_followed_is_named_and_never_passes(reference, words):
    with pytest.raises(AssertionError, match=words) as caught:
        assert_matches(reference, reference, (randn(4, 32),))
    assert not str(caught.value).startswith("fail")


def test_a_write_to_a_tensor_that_is_no_argument_is_refused_before_it_is_made():
    cache = torch.zeros(4, 32)
    with pytest.raises(AssertionError, match="not among the arguments"):
        assert_matches(lambda x: x.clone(), lambda x: cache.copy_(x), (randn(4, 32),))
    assert not cache.any()


@pytest.mark.parametrize(
    ("reference", "args", "error", "words"),
    [
        (torch.relu, torch.ones(3), TypeError, r"as in \(x,\)"),
        (torch.relu, (3,), ValueError, "no tensor"),
        (torch.relu, (torch.ones(3, device="meta"),), ValueError, "cannot be read"),
        (lambda x: x.view(7), (torch.ones(3),), ValueError, r"raised RuntimeError at .*test_calls.py"),
        (lambda x: None, (torch.ones(3),), ValueError, "returns nothing"),
    ],
)
def test_bad_input_is_named(reference, args, error, words):
    with pytest.raises(error, match=words):
        assert_matches(torch.relu, reference, args)


@dataclass
class Settings:
    bias: torch.Tensor
    gain: float


def nested(pair, *, settings, mode="add", missing=None):
    x, y = pair
    return {"sum": (x + y + settings.bias) * settings.gain, "none": missing, "rows": len(x)}


def test_keywords_and_containers_are_passed_as_they_are_and_their_tensors_are_probed():
    args, kwargs = ([randn(4, 8), randn(4, 8)],), {"settings": Settings(torch.zeros(8), 2.0), "mode": "add"}
    assert_matches(nested, nested, args, kwargs)

    def without_bias(pair, *, settings, mode):
        return nested(pair, settings=Settings(0 * settings.bias, settings.gain))

    with pytest.raises(AssertionError, match=r"leaves out `settings\.bias`"):
        assert_matches(without_bias, nested, args, kwargs)


def test_every_probe_has_the_example_s_strides_indices_and_mask_and_a_positive_scale():
    x, index, mask = randn(8, 6).T[::2], torch.tensor([2, 0]), torch.tensor([0.0, -torch.inf] * 4)
    seen = []

    def reference(x, index, mask, scale):
        return (x[index] * scale + mask).softmax(-1)

    def kernel(*args):
        seen.append([each.clone(memory_format=torch.contiguous_format) for each in args] + [args[0].stride()])
        return reference(*args)

    assert_matches(kernel, reference, (x, index, mask, torch.tensor(0.5)), case=None)
    assert all(each[4] == x.stride() and torch.equal(each[1], index) and each[3] > 0 for each in seen)
    assert sum(torch.equal(each[2], mask) for each in seen) > 0.9 * len(seen)
    for position in (0, 3):
        sizes = [each[position].abs().max() for each in seen]
        assert min(sizes) < 1e-6 and max(sizes) > 1e5


def test_a_module_is_a_reference_and_may_ask_for_a_gpu():
    layer = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.SiLU()).bfloat16()

    def reference(x):
        assert x.is_cuda
        return layer(x) + torch.ones(8, device="cuda", dtype=x.dtype)

    with torch.inference_mode():
        assert_matches(lambda x: layer(x) + 1, reference, (randn(4, 16),))
    with pytest.raises(AssertionError, match=r"^fail"):
        assert_matches(lambda x: layer(x) + 1.01, reference, (randn(4, 16),))


def test_a_kernel_may_refuse_other_numbers_and_a_reference_other_values():
    def kernel(x, power):
        assert power == 2.0
        return x * x

    def reference(x, power):
        assert x.abs().max() < 100
        return x * x * (power / 2)

    assert_matches(kernel, reference, (randn(4, 16), 2.0))


def test_a_result_of_another_dtype_fails():
    with pytest.raises(AssertionError, match="is bfloat16, should be float32"):
        assert_matches(lambda x: x * 3, lambda x: x.float() * 3, (randn(4, 16),))

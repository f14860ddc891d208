"""What the built-in kernels refuse, and how they treat `out` and strided operands."""

import inspect

import pytest
import torch

from kernelproof.kernels import _torch, _triton
from kernelproof.kernels._registry import BUILTINS, Request, Unavailable
from kernelproof.operations import OPERATIONS
from support.running import run_here, small_contract

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES = sorted(name for name in OPERATIONS if hasattr(_triton, name))
WITH_OUT = [name for name in NAMES if "out" in inspect.signature(getattr(_torch, name)).parameters]
ENCODERS = [name for name in NAMES if name.startswith(("e4m3_encode", "prepack", "quantize"))]
WITH_CODES = [name for name in NAMES if name not in (*ENCODERS, "mla_gate", "latent_tail_bf16")]


@pytest.fixture(params=[_torch, _triton], ids=["torch", "triton"])
def kernels(request):
    return request.param


def operands(name, device):
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    def integers(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    x, weight, codes = random(3, 128), random(5, 128), random(5, 128, dtype=E4M3)
    row_scale, group_scale = random(5).float(), random(5, 2).float()
    tail = [x, random(3, 5), random(128)]
    caches = [random(4, 3, 2, 6, dtype=E4M3), random(4, 3, 2, 6, dtype=E4M3)]
    requests = [integers([[2, 0], [1, 3]]), integers([5, 4]), integers([0, 1, 3])]
    return {
        "e4m3_encode": [x],
        "e4m3_decode": [codes],
        "prepack_row": [weight],
        "prepack_group64": [weight],
        "gemm_row": [x, codes, row_scale],
        "gemm_group64": [x, codes, group_scale],
        "gemm_w8a8": [x.to(E4M3), codes, random(3).float(), row_scale],
        "gemm_w8a8_block": [x.to(E4M3), codes, random(3, 1).float(), random(1, 1).float()],
        "quantize_token": [x],
        "quantize_group128": [x],
        "quantize_tensor": [x],
        "kda_input": [x, codes, group_scale],
        "latent_tail_bf16": [*tail, weight, 1e-5],
        "latent_tail_fp8": [*tail, codes, row_scale, 1e-5],
        "mla_gate": [x, weight, random(3, 5)],
        "kv_store": [random(3, 2, 6), random(3, 2, 6), *caches, integers([7, -1, 0], torch.int64), 0.5, 0.3],
        "kv_read": [random(3, 4, 6), *caches, *requests, 0.4, 0.5, 0.3],
    }[name]


def changed(arguments, change):
    return [change(argument) if torch.is_tensor(argument) else argument for argument in arguments]


def each_changed(arguments, change):
    for index, argument in enumerate(arguments):
        if torch.is_tensor(argument):
            yield [*arguments[:index], change(argument), *arguments[index + 1 :]]


@pytest.mark.parametrize("name", WITH_CODES)
def test_e5m2_operands_are_refused_by_name(kernels, name, device):
    arguments = changed(operands(name, device), lambda t: t.view(E5M2) if t.dtype == E4M3 else t)
    with pytest.raises(ValueError, match="E5M2"):
        getattr(kernels, name)(*arguments)


@pytest.mark.parametrize("name", ENCODERS)
def test_e5m2_results_are_refused_by_name(kernels, name, device):
    with pytest.raises(ValueError, match="E5M2"):
        getattr(kernels, name)(*operands(name, device), dtype=E5M2)


@pytest.mark.parametrize("name", NAMES)
def test_any_operand_on_the_meta_device_is_refused_by_name(kernels, name, device):
    for arguments in each_changed(operands(name, device), lambda t: t.to("meta")):
        with pytest.raises(ValueError, match="meta"):
            getattr(kernels, name)(*arguments)


@pytest.mark.parametrize("name", NAMES)
def test_compiled_triton_refuses_the_cpu_by_name(name):
    with pytest.raises(ValueError, match="cpu"):
        getattr(_triton, name)(*operands(name, "cpu"))


@pytest.mark.parametrize("name", NAMES)
def test_any_operand_of_a_wrong_dtype_is_refused(kernels, name, device):
    for arguments in each_changed(operands(name, device), torch.Tensor.double):
        with pytest.raises(ValueError, match=r"is torch\.float64, but must be"):
            getattr(kernels, name)(*arguments)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*ENCODERS, "e4m3_decode")])
def test_any_operand_of_a_wrong_shape_is_refused(kernels, name, device):
    for arguments in each_changed(
        operands(name, device), lambda t: t[:-1] if t.shape == (2, 2) else t[..., 1:]
    ):
        with pytest.raises(ValueError, match="but must be"):
            getattr(kernels, name)(*arguments)


def test_a_partial_group_is_refused(kernels, device):
    with pytest.raises(ValueError, match="K is 96, but must be a multiple of 64"):
        kernels.prepack_group64(torch.ones(2, 96, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("name", ["quantize_token", "quantize_group128", "quantize_tensor"])
def test_a_quantizer_saturates_at_its_largest_and_keeps_nan(kernels, name, device):
    x = torch.tensor([[torch.nan, 240, -1000, 2] * 32], dtype=torch.bfloat16, device=device)
    codes, scale = getattr(kernels, name)(x, dtype=torch.float8_e4m3fnuz, largest=224)
    values = codes.cpu().float()[0]
    assert values[0].isnan() and values[1:4].tolist() == [224, -224, 2] and scale.item() == 1


def test_heads_that_do_not_divide_are_refused(kernels, device):
    q, *rest = operands("kv_read", device)
    with pytest.raises(ValueError, match="3 heads"):
        kernels.kv_read(q[:, :3], *rest)


@pytest.mark.parametrize("name", WITH_OUT)
def test_out_is_filled_and_nothing_around_it(kernels, name, device):
    kernel, arguments = getattr(kernels, name), operands(name, device)
    expected = kernel(*arguments)
    buffer = torch.full((3, *expected.shape), torch.nan, device=device).to(expected.dtype)
    out = buffer[1]
    assert kernel(*arguments, out=out) is out
    assert torch.equal(out.float(), expected.float())
    assert buffer[::2].float().isnan().all()
    with pytest.raises(ValueError, match="out has shape"):
        kernel(*arguments, out=buffer)
    with pytest.raises(ValueError, match="contiguous"):
        kernel(*arguments, out=out.mT.contiguous().mT)


@pytest.mark.parametrize("name", NAMES)
def test_strided_unaligned_operands_give_the_same_result(kernels, name, device):
    def every_second(tensor):
        return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)

    def results(arguments):
        returned = getattr(kernels, name)(*arguments)
        tensors = arguments[2:4] if returned is None else returned
        return [tensor.float().tolist() for tensor in tensors]

    assert results(changed(operands(name, device), every_second)) == results(operands(name, device))


@pytest.mark.parametrize(
    ("parent", "keys"),
    [
        ("mla_store_fp8", 'variant = "reciprocal"'),
        ("add_rms_norm_fp8_token", 'variant = "residual-in-place"\nformat = "e4m3fnuz"\nlargest = 224'),
        ("add_rms_norm_mxfp4", 'scale_rule = "floor"'),
        ("quantize_nvfp4", 'variant = "inverse"'),
    ],
)
def test_a_kernel_is_given_the_settings_of_its_contract(tmp_path, parent, keys):
    assert run_here(small_contract(tmp_path, parent, keys), "torch").verdict == "pass"


def test_an_operation_that_is_named_as_one_of_our_modules_has_no_built_in_kernel():
    with pytest.raises(Unavailable, match="no kernel"):
        BUILTINS["torch"].load(Request("gemm", "e4m3", None, ()), "cpu")

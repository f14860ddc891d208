"""Which calls reach the fast kernel."""

import math

import pytest
import torch
from dispatch._layers import OPERATIONS, Layer, random, same_bits
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from kernelproof.kernels import _torch, dispatch


@pytest.fixture(params=OPERATIONS)
def layer(request):
    return Layer.loaded(request.param)


def test_the_exact_contract_reaches_the_kernel(layer):
    assert layer.module.last_path is None
    layer.assert_fast()
    assert layer.operation in layer.module.last_path.reason
    torch.testing.assert_close(layer.fused(), layer.unfused(), rtol=0.05, atol=0.05)


def test_the_defaults_are_the_kimi_k3_shapes():
    def shapes(module):
        return {name: tuple(tensor.shape) for name, tensor in module(device="meta").state_dict().items()}

    assert shapes(dispatch.KDAProjection) == {"weight": (6284, 7168)}
    assert shapes(dispatch.LatentTail) == {"weight": (7168, 3584), "rms_weight": (3584,)}
    assert shapes(dispatch.MLAGate) == {"weight": (1536, 7168)}


def test_fp8_is_opt_in():
    kda = Layer("kda_input", dispatch.KDAProjection(128, 44, kernel="torch"), [random((1, 128), 1)])
    kda.module.load_state_dict(kda.weights(0))
    kda.assert_unfused("fp8=True")
    assert [*kda.module.buffers(), *Layer.loaded("latent_tail_bf16").module.buffers()] == []


@pytest.mark.parametrize(
    "change", [lambda x: x.repeat(2, 1), lambda x: x[:0], lambda x: x[0], lambda x: x[None]]
)
def test_other_shapes(layer, change):
    layer.inputs = [change(x) for x in layer.inputs]
    layer.assert_unfused("shape")


def strided(x):
    return x.repeat_interleave(2, dim=-1)[..., ::2]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize(("change", "reason"), [(strided, "contiguous"), (misaligned, "aligned")])
def test_other_layouts_of_each_operand(layer, change, reason):
    for i, x in enumerate(layer.inputs):
        layer.inputs[i] = change(x)
        layer.assert_unfused(reason)
        layer.inputs[i] = x
    for parameter in layer.module.parameters():
        original = parameter.data
        parameter.data = change(original)
        layer.module.prepare()
        layer.assert_unfused(reason)
        parameter.data = original
    layer.module.prepare()
    layer.assert_fast()


def test_tensor_subclasses():
    class EnginesParameter(torch.nn.Parameter):
        pass

    layer = Layer.loaded("kda_input")
    layer.module.weight = EnginesParameter(layer.module.weight.data, requires_grad=False)
    layer.module.prepare()
    layer.assert_fast()
    layer.module(TwoTensor(layer.inputs[0], layer.inputs[0].clone()))
    assert "plain" in layer.module.last_path.reason


@pytest.mark.parametrize("sizes", [(0, 8), (8, -1)])
def test_sizes_below_one(sizes):
    with pytest.raises(ValueError, match="at least 1"):
        dispatch.MLAGate(*sizes)


def test_another_dtype():
    layer = Layer.loaded("latent_tail_fp8")
    layer.inputs[1] = layer.inputs[1].float()
    layer.assert_unfused("shared is torch.float32")


def test_another_device(layer):
    layer.inputs = [x.to("meta") for x in layer.inputs]
    layer.module._unfused = lambda *inputs: "unfused"
    assert layer.module(*layer.inputs) == "unfused"
    assert "meta" in layer.module.last_path.reason


@pytest.mark.parametrize("epsilon", [0.0, -1e-5, 2.0**-127, 1e39, math.inf, math.nan])
def test_epsilon_out_of_range(epsilon):
    layer = Layer.loaded("latent_tail_fp8", epsilon=epsilon)
    layer.assert_unfused("epsilon")
    layer.module.epsilon = 2.0**-126
    layer.assert_fast()


def test_gradients_flow_through_the_unfused_path(layer):
    for tensor in [*layer.inputs, *layer.module.parameters()]:
        tensor.requires_grad_()
        layer.assert_unfused("gradient").sum().backward()
        assert tensor.grad.any()
        with torch.no_grad():
            layer.assert_fast()
        tensor.requires_grad_(False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_gradients():
    layer = Layer.loaded("kda_input")
    with forward_ad.dual_level():
        layer.inputs[0] = forward_ad.make_dual(layer.inputs[0], layer.inputs[0].clone())
        assert forward_ad.unpack_dual(layer.assert_unfused("gradient")).tangent.any()


def test_vmap(layer):
    result = torch.vmap(layer.module)(*(x[None] for x in layer.inputs))
    assert "plain" in layer.module.last_path.reason
    torch.testing.assert_close(result[0], layer.unfused())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(layer, dtype):
    with torch.autocast("cpu", dtype):
        layer.module.prepare()
        layer.assert_unfused("autocast")
    layer.assert_fast()


def test_a_compiled_graph_holds_no_packed_weights():
    layer = Layer.loaded("kda_input")
    result = torch.compile(layer.module, backend="eager", fullgraph=True)(*layer.inputs)
    assert same_bits(result, layer.unfused())
    assert "traced" in layer.module.last_path.reason


@pytest.mark.parametrize("error", [RuntimeError, ValueError, NotImplementedError])
def test_an_exception_from_the_kernel_is_not_swallowed(error):
    def broken(*operands):
        raise error("from the kernel")

    layer = Layer.loaded("mla_gate", kernel=broken)
    with pytest.raises(error, match="from the kernel"):
        layer.module(*layer.inputs)


def test_a_kernel_that_is_a_module_stays_out_of_the_state_dict():
    kernel = torch.nn.Linear(1, 1)
    kernel.forward = _torch.mla_gate
    layer = Layer.loaded("mla_gate", kernel=kernel)
    assert same_bits(layer.module(*layer.inputs), layer.fused())
    assert layer.module.last_path.kernel == "Linear"
    assert list(layer.module.state_dict()) == ["weight"]

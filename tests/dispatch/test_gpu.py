"""The real Triton kernels at the Kimi-K3 shapes, eagerly and in graphs."""

import importlib

import pytest
import torch
from dispatch._layers import ALIASES, OPERATIONS, PACKED, Layer, random, same_bits

from kernelproof.kernels.dispatch import _packed
from kernelproof.testing import assert_reached

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def triton_kernels():
    pytest.importorskip("triton")
    return importlib.import_module("kernelproof.kernels._triton")


def on_the_gpu(operation, kernel="triton"):
    return Layer.loaded(operation, (), kernel=kernel, device="cuda")


def capture(layer):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layer.module(*layer.inputs)
        layer.unfused()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = layer.module(*layer.inputs)
    return graph, result


def bytes_ever_allocated():
    return torch.cuda.memory_stats()["allocated_bytes.all.allocated"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_default_on_a_validated_gpu(operation, triton_kernels):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs NVIDIA sm_90")
    layer = on_the_gpu(operation, kernel=None)
    layer.assert_fast("triton", triton_kernels)
    fast, unfused = layer.module(*layer.inputs).float(), layer.unfused().float()
    assert (fast - unfused).norm() < (0.04 if operation in PACKED else 0.01) * unfused.norm()
    layer.inputs = [x.repeat(2, 1) for x in layer.inputs]
    layer.assert_unfused("shape")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_replay_sees_new_inputs_and_reloaded_weights(operation, triton_kernels):
    layer = on_the_gpu(operation)
    graph, result = capture(layer)
    assert layer.module.last_path.kernel == "triton"
    graph.replay()
    first = result.clone()
    assert same_bits(first, layer.fused(triton_kernels))
    layer.module.load_state_dict(layer.weights(1))
    layer.inputs[0].copy_(random(layer.inputs[0].shape, 7))
    graph.replay()
    assert same_bits(result, layer.fused(triton_kernels))
    assert not same_bits(result, first)


@pytest.mark.parametrize("operation", PACKED)
@pytest.mark.parametrize("stale", [False, True])
def test_capture_packs_nothing(operation, stale, triton_kernels, monkeypatch):
    layer = on_the_gpu(operation)
    if stale:
        layer.module.weight.neg_()
    monkeypatch.delattr(_packed, "pack")
    allocated = []
    layer.module.register_forward_pre_hook(lambda *_: allocated.append(bytes_ever_allocated()))
    layer.module.register_forward_hook(lambda *_: allocated.append(bytes_ever_allocated()))
    graph, result = capture(layer)
    graph.replay()
    assert layer.module.last_path.kernel == (None if stale else "triton")
    assert same_bits(result, layer.unfused() if stale else layer.fused(triton_kernels))
    if not stale:  # the BLAS library may take a workspace for the unfused path
        assert result.nbytes <= allocated[-1] - allocated[-2] < 2 * result.nbytes


@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_that_torch_does_not_count(alias, triton_kernels):
    layer = on_the_gpu("kda_input")
    view = ALIASES[alias](layer.module.weight)
    graph, result = capture(layer)
    assert layer.module.last_path.kernel == "triton"
    view.fill_(1)
    layer.assert_unfused("changed")
    graph.replay()
    assert result[:, : len(layer.module.weight)].isnan().all()
    layer.module.prepare()
    graph.replay()
    assert same_bits(result, layer.fused(triton_kernels))


@pytest.mark.parametrize("operation", PACKED)
def test_batches_between_calls_cost_no_comparison(operation, triton_kernels, monkeypatch):
    layer = on_the_gpu(operation)
    monkeypatch.delattr(_packed, "matches")
    for rows in (2, 64):
        layer.module(*(x.repeat(rows, 1) for x in layer.inputs))
        layer.assert_fast("triton", triton_kernels)


def test_prepare_refuses_during_capture(triton_kernels):
    layer = on_the_gpu("kda_input")
    layer.module(*layer.inputs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with assert_reached("triton", "kda_input"):
            layer.module(*layer.inputs)
        before = bytes_ever_allocated()
        with pytest.raises(RuntimeError, match="a graph is being captured"):
            layer.module.prepare()
        after = bytes_ever_allocated()
    assert after == before
    layer.assert_unfused("prepare()")


def test_a_replay_never_gives_the_old_weights_after_a_refused_load(triton_kernels):
    layer = on_the_gpu("latent_tail_fp8")
    graph, result = capture(layer)
    weights = layer.weights(1)
    weights["weight"][0, 0] = torch.nan
    layer.module.load_state_dict(weights)
    graph.replay()
    assert result.isnan().all()


@pytest.mark.parametrize("operation", PACKED)
def test_moving_between_the_cpu_and_the_gpu(operation, triton_kernels):
    layer = Layer.loaded(operation, (1024, 44), kernel="triton")
    inputs = layer.inputs
    layer.module.cuda()
    layer.inputs = [x.cuda() for x in inputs]
    layer.assert_fast("triton", triton_kernels)
    with torch.autocast("cuda"):
        layer.assert_unfused("autocast")
    assert list(layer.module.cpu().buffers()) == []
    layer.inputs = inputs
    layer.assert_unfused("needs a GPU")

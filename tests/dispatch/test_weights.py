"""Packed weights are the current weights, or they are not used."""

import copy
import ctypes
import gc
import io
import math
import pickle

import pytest
import torch
from dispatch._layers import ALIASES, OPERATIONS, PACKED, Layer, same_bits

from kernelproof.kernels.dispatch import _packed


@pytest.fixture(params=PACKED)
def layer(request):
    return Layer.loaded(request.param)


def addresses(module):
    return [buffer.data_ptr() for buffer in module.buffers()]


def test_packed_weights_are_buffers_outside_the_state_dict(layer):
    assert [buffer.dtype for buffer in layer.module.buffers()] == [torch.float8_e4m3fn, torch.float32]
    assert list(layer.module.state_dict()) == [name for name, _ in layer.module.named_parameters()]


def test_only_loading_packs(layer, monkeypatch):
    monkeypatch.delattr(_packed, "pack")
    layer.module.to("cpu", torch.bfloat16).eval()
    layer.assert_fast()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_engines_loader_must_call_prepare(operation):
    layer = Layer.empty(operation)
    layer.module.load_state_dict({}, strict=False)
    for name, tensor in layer.weights(1).items():
        getattr(layer.module, name).data.copy_(tensor)
    layer.assert_unfused("prepare()")
    layer.module.prepare()
    layer.assert_fast()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_loading_repacks_in_place(layer, assign, nested):
    before, buffers = layer.fused(), list(layer.module.buffers())
    target, prefix = (torch.nn.Sequential(layer.module), "0.") if nested else (layer.module, "")
    target.load_state_dict({prefix + name: new for name, new in layer.weights(1).items()}, assign=assign)
    layer.assert_fast()
    assert not same_bits(layer.fused(), before)
    assert addresses(layer.module) == [buffer.data_ptr() for buffer in buffers]


def test_loading_by_swapping_tensors(layer, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    layer.module.load_state_dict(layer.weights(1))
    layer.module.float().bfloat16()
    layer.assert_fast()


def test_a_weights_memory_may_be_freed_and_restored_as_fsdp_does(layer):
    layer.assert_fast()
    for name, tensor in layer.weights(1).items():
        storage = getattr(layer.module, name).untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        storage.resize_(size)
        getattr(layer.module, name).data.copy_(tensor)
    layer.assert_unfused("prepare()")
    layer.module.prepare()
    layer.assert_fast()


def swap_data_until_the_address_returns(module, new):
    address = module.weight.data_ptr()
    for _ in range(50):
        module.weight.data = torch.empty(0, dtype=torch.bfloat16)
        module.weight.data = new.clone()
        if module.weight.data_ptr() == address:
            return


UPDATES = {
    "copy_": lambda module, new: module.weight.copy_(new),
    "one row": lambda module, new: module.weight[3].copy_(new[3]),
    "state_dict alias": lambda module, new: module.state_dict()["weight"].copy_(new),
    "new parameter": lambda module, new: setattr(module, "weight", torch.nn.Parameter(new, False)),
    "new data": lambda module, new: setattr(module.weight, "data", new),
    "new data, old address": swap_data_until_the_address_returns,
    "scales changed": lambda module, new: list(module.buffers())[1].zero_(),
    "codes cast": lambda module, new: setattr(module, "_codes", module._codes.half()),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_closes_the_fast_path_until_prepare(layer, update):
    UPDATES[update](layer.module, layer.weights(1)["weight"])
    layer.assert_unfused("changed")
    layer.module.prepare()
    layer.assert_fast()


@pytest.mark.parametrize("taken", ["before prepare", "before a call", "just now"])
@pytest.mark.parametrize("alias", [*ALIASES, "numpy"])
def test_a_write_that_torch_does_not_count_closes_the_fast_path(layer, alias, taken):
    view = ALIASES.get(alias, through_numpy)(layer.module.weight)
    if taken == "before prepare":
        layer.module.prepare()
    if taken != "just now":
        layer.assert_fast()
    for value in (0, 1):
        view.fill_(value)
        layer.assert_unfused("changed")
        layer.module.prepare()
        layer.assert_fast()


def through_numpy(weight):
    return torch.from_numpy(weight.view(torch.int16).numpy()).view(torch.bfloat16)[:32]


def test_a_write_through_a_pointer(layer):
    ctypes.memset(layer.module.weight.data_ptr(), 0, 64)
    layer.assert_unfused("changed")


@pytest.mark.parametrize("owner", ["numpy", "a shared mapping"])
def test_memory_that_is_not_torchs_own_is_compared_at_each_call(layer, owner):
    weight = layer.module.weight.data.clone()
    weight = through_numpy(weight[None])[0] if owner == "numpy" else weight.share_memory_()
    address = weight.data_ptr()
    layer.module.load_state_dict(layer.module.state_dict() | {"weight": weight}, assign=True)
    layer.assert_fast()
    ctypes.memset(address, 0, 64)
    layer.assert_unfused("changed")


def test_layers_that_share_memory_each_see_a_write(layer):
    twin = Layer.empty(layer.operation)
    twin.module.load_state_dict(layer.module.state_dict(), assign=True)
    layer.module.weight.data[:32].zero_()
    layer.module.prepare()
    twin.assert_unfused("changed")
    layer.assert_fast()


def test_a_read_costs_one_comparison_at_most_and_moves_nothing(layer, monkeypatch):
    address, compared, compare = layer.module.weight.data_ptr(), [], _packed.matches
    monkeypatch.setattr(_packed, "matches", lambda *arguments: compared.append(1) or compare(*arguments))
    saved_and_loaded(layer.module)
    for _ in range(3):
        layer.assert_fast()
        layer.module(*(x.repeat(2, 1) for x in layer.inputs))
        torch.compile(layer.module, backend="eager", fullgraph=True)(*layer.inputs)
    assert len(compared) == 1 and layer.module.weight.data_ptr() == address


def test_a_garbage_collection_is_no_change(layer):
    cycle = [layer.module.weight.untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    layer.assert_fast()


def test_a_change_that_is_seen_spoils_the_scales_for_a_replay(layer):
    layer.module.weight.data[:32].zero_()
    layer.assert_unfused("changed")
    assert list(layer.module.buffers())[1].isnan().all()


def test_during_capture_a_doubt_takes_the_unfused_path_and_records_nothing_else(layer, monkeypatch):
    layer.module.weight.data_ptr()
    with monkeypatch.context() as patch:
        patch.setattr(_packed, "is_capturing", lambda: True)
        patch.delattr(_packed, "matches")
        layer.assert_unfused("before the capture")
    layer.assert_fast()


@pytest.mark.parametrize("operation", OPERATIONS[2:])
def test_bf16_kernels_read_the_live_weights(operation):
    layer = Layer.loaded(operation)
    for parameter in layer.module.parameters():
        parameter.data.neg_()
        layer.assert_fast()


def test_a_weight_of_another_shape(layer):
    layer.module.weight = torch.nn.Parameter(layer.module.weight[:1].clone(), False)
    layer.module.prepare()
    layer.assert_unfused("shape")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_cast_leaves_the_packed_weights_alone(layer, dtype):
    buffers, inputs = [buffer.clone() for buffer in layer.module.buffers()], layer.inputs
    before = addresses(layer.module)
    torch.nn.Sequential(layer.module).to(dtype)
    assert [*map(same_bits, layer.module.buffers(), buffers)] == [True, True]
    layer.inputs = [x.to(dtype) for x in inputs]
    layer.assert_unfused(str(dtype))
    layer.module.bfloat16()
    layer.inputs = inputs
    layer.assert_fast()
    assert addresses(layer.module) == before


def test_a_move_leaves_no_buffers_behind(layer):
    weights = layer.weights(1)
    assert list(layer.module.to("meta").buffers()) == []
    layer.module.to_empty(device="cpu")
    assert list(layer.module.buffers()) == []
    layer.module.load_state_dict(weights)
    layer.assert_fast()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_construction_on_the_meta_device(operation):
    layer = Layer.empty(operation, device="meta")
    layer.module.prepare()
    assert layer.module(*(x.to("meta") for x in layer.inputs)).is_meta
    assert layer.module.last_path.kernel is None
    layer.module.load_state_dict(layer.weights(0), assign=True)
    layer.assert_fast()


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, saved_and_loaded, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_packs_for_itself(layer, clone):
    twin = Layer(layer.operation, clone(layer.module), layer.inputs)
    twin.assert_unfused("prepare()")
    twin.module.prepare()
    twin.assert_fast()
    layer.assert_fast()
    assert not set(addresses(twin.module)) & set(addresses(layer.module))


@pytest.mark.parametrize("operation", PACKED)
def test_updates_are_seen_in_inference_mode(operation):
    with torch.inference_mode():
        layer = Layer.loaded(operation)
        layer.module.float().bfloat16()
        layer.assert_fast()
        layer.module.weight.neg_()
        layer.assert_unfused("changed")
    layer.module.prepare()
    layer.assert_fast()


def test_an_inference_tensor_is_not_packed(layer):
    with torch.inference_mode():
        layer.module.weight.data = layer.weights(1)["weight"]
        layer.assert_unfused("changed")
        layer.module.load_state_dict(layer.weights(2), assign=True)
        layer.assert_unfused("inference tensor")
        layer.module.float().bfloat16()
    layer.assert_unfused("inference tensor")
    layer.module.load_state_dict(layer.weights(3), assign=True)
    layer.assert_fast()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_weights_that_are_not_finite(layer, value):
    weights, before = layer.weights(1), addresses(layer.module)
    weights["weight"][5, 7] = value
    layer.module.load_state_dict(weights)
    layer.assert_unfused("not finite")
    assert list(layer.module.buffers())[1].isnan().all()
    layer.module.load_state_dict(layer.weights(2))
    layer.assert_fast()
    assert addresses(layer.module) == before


def test_a_width_that_has_no_whole_groups():
    Layer.loaded("kda_input", (100, 44)).assert_unfused("multiple of 64")


def test_a_failure_while_packing_leaves_the_fast_path_closed(layer, monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError

    monkeypatch.setattr(_packed, "pack", out_of_memory)
    layer.module.weight.data.neg_()
    with pytest.raises(MemoryError):
        layer.module.prepare()
    layer.assert_unfused("prepare()")


def test_nothing_is_packed_during_capture(layer, monkeypatch):
    monkeypatch.setattr(_packed, "is_capturing", lambda: True)
    monkeypatch.delattr(_packed, "pack")
    with pytest.raises(RuntimeError, match="captur"):
        layer.module.load_state_dict(layer.weights(1))
    layer.assert_unfused("prepare()")

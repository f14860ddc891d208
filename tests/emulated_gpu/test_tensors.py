"""What Python code sees on the emulated GPU."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelproof._emulated_gpu import emulating
from kernelproof._emulator.errors import StrayAccess, Unsupported

OPERAND = torch.ones(4)
ON_GPU = [
    lambda: OPERAND,
    lambda: OPERAND[1:] * torch.tensor(2.0),
    lambda: torch.empty(2, device="cuda"),
    lambda: torch.arange(2, device=OPERAND.device),
    lambda: torch.zeros(2, device=torch.cuda.current_device()),
    lambda: OPERAND.new_tensor([1.0]),
    lambda: OPERAND.to(torch.float16),
    lambda: torch.ones(2).cuda(),
    lambda: torch.ones(2, pin_memory=True).to("cuda:0", torch.float16, non_blocking=True),
    lambda: torch.ones(2).to(OPERAND),
    lambda: torch.as_tensor(torch.ones(2), device="cuda"),
    lambda: torch.ones_like(torch.ones(2), device="cuda"),
    lambda: torch.nn.Linear(2, 2).cuda()(OPERAND[:2]),
]
ON_HOST = [
    lambda: torch.ones(2),
    lambda: torch.cat([torch.ones(2), torch.ones(2)]).max(0).values,
    lambda: OPERAND.cpu(),
    lambda: OPERAND.to(device="cpu"),
    lambda: torch.empty_like(OPERAND, device="cpu").copy_(OPERAND),
]


@pytest.mark.parametrize(("make", "device"), [(f, "cuda:0") for f in ON_GPU] + [(f, "cpu") for f in ON_HOST])
def test_a_tensor_is_where_a_real_program_would_have_it(make, device):
    with emulating("gfx950"):
        tensor = make()
        assert (str(tensor.device), tensor.is_cuda, tensor.is_cpu) == (
            device,
            device != "cpu",
            device == "cpu",
        )
        assert OPERAND.is_cuda


def test_a_default_device_is_followed():
    with emulating("gfx950"), torch.device("cuda"):
        assert torch.ones(2).is_cuda
    with emulating("gfx950"):
        torch.set_default_device("cuda")
        try:
            assert torch.ones(2).is_cuda
        finally:
            torch.set_default_device(None)


@pytest.mark.parametrize(("architecture", "capability"), [("gfx942", (9, 4)), ("gfx950", (9, 5))])
def test_torch_and_triton_name_the_architecture_and_forget_it_afterwards(architecture, capability):
    before = dict(vars(torch.cuda)), torch.version.hip, triton.runtime.driver._active
    with emulating(architecture), torch.cuda.device(OPERAND.device), torch.cuda.stream(torch.cuda.Stream()):
        assert torch.cuda.is_available() and torch.version.hip
        assert torch.cuda.get_device_properties(0).gcnArchName.startswith(architecture)
        assert torch.cuda.get_device_capability() == capability
        assert triton.runtime.driver.active.get_current_target().arch == architecture
    assert before == (dict(vars(torch.cuda)), torch.version.hip, triton.runtime.driver._active)


def test_every_way_of_asking_for_a_gpu_finds_it():
    with emulating("gfx942"):
        assert torch.accelerator.is_available() and torch.accelerator.device_count() == 1
        assert torch.accelerator.current_accelerator().type == "cuda" and torch.backends.cuda.is_built()
        assert torch.get_device_module() is torch.cuda and torch.cuda.is_initialized()
        assert torch.cuda.get_arch_list() == ["gfx942"] and min(torch.cuda.mem_get_info()) > 1 << 30
        assert torch.cuda.current_stream() == torch.cuda.default_stream() != torch.cuda.Stream()
        with torch.cuda.nvtx.range("name"), torch.accelerator.device_index(0):
            OPERAND.record_stream(torch.accelerator.current_stream())
            torch.accelerator.synchronize()
    assert (torch.get_device_module() is torch.cuda) == torch.backends.cuda.is_built()


def test_autocast_rounds_as_on_a_gpu():
    with emulating("gfx950"), torch.autocast("cuda", torch.bfloat16):
        assert (OPERAND[None] @ OPERAND[:, None]).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: triton.testing.do_bench(lambda: None), "times itself"),
        (lambda: torch.cuda.CUDAGraph(), "graph"),
        (lambda: torch.cuda.cudart(), "runtime"),
        (lambda: torch._cslt_compress(OPERAND), "_cslt_compress"),
    ],
)
def test_what_the_emulated_gpu_lacks_is_no_fault_of_the_kernel(call, words):
    with emulating("gfx950") as gpu, pytest.raises(Unsupported, match=words):
        call()
    assert gpu.error


@pytest.mark.parametrize("device_types", [None, "cuda"])
def test_a_custom_operator_takes_its_gpu_path(device_types):
    @torch.library.custom_op(f"emulated::path_{device_types}", mutates_args=(), device_types=device_types)
    def path(x: torch.Tensor) -> torch.Tensor:
        return torch.full((1,), float(x.is_cuda), device=x.device)

    with emulating("gfx950"):
        assert (
            path(OPERAND).item() == getattr(torch.ops.emulated, f"path_{device_types}")(OPERAND).item() == 1
        )


@triton.jit
def scale(pair, count, half: tl.float16, double: tl.float64, flag, nothing):
    i = tl.arange(0, 4)
    tl.store(pair[1] + i, tl.load(pair[0] + i) * half + double + count + flag)


@triton.jit
def follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


@triton.jit
def copy_tile(source, out):
    tl.store(out + tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8), source.load([0, 0]))


def test_every_kind_of_argument_arrives():
    with emulating("gfx950"):
        out, tile = torch.empty(4, device="cuda"), torch.empty(8, 8, device="cuda")
        scale[(1,)]((OPERAND, out), -(2**33), 0.5, 2.0**33, True, None)
        copy_tile[(1,)](TensorDescriptor.from_tensor(OPERAND.repeat(5, 1), [8, 8]), tile)
    assert out.tolist() == [1.5] * 4
    assert tile.sum() == tile[:5, :4].sum() == 20


def test_a_compiled_kernel_says_how_many_registers_it_takes():
    with emulating("gfx950"):
        kernel = follow.warmup(OPERAND.long(), OPERAND, grid=(1,))
        kernel._init_handles()
    assert 0 < kernel.n_regs <= 16 and kernel.n_spills == 0


def test_a_launch_reaches_a_tensor_whose_address_was_taken_but_not_one_of_an_earlier_launch():
    with emulating("gfx950"):
        out = torch.zeros(1, device="cuda")
        follow[(1,)](torch.tensor([OPERAND.data_ptr()], device="cuda"), out)
        assert out.item() == 1
    other = torch.ones(4)
    address = other.data_ptr()
    with emulating("gfx950"), pytest.raises(StrayAccess, match=r"test_tensors\.py"):
        scale[(1,)]((OPERAND, other), 0, 1.0, 0.0, True, None)
        follow[(1,)](torch.tensor([address], device="cuda"), out)


@pytest.mark.parametrize(
    "make", [lambda: torch.zeros(1, pin_memory=True), lambda: torch.zeros(1).pin_memory()]
)
def test_a_launch_reaches_pinned_memory_of_the_host(make):
    with emulating("gfx950"):
        out = make()
        follow[(1,)](torch.tensor([OPERAND.data_ptr()], device="cuda"), out)
        assert out.is_cpu and out.is_pinned() and out.item() == 1
        assert not (out + 1).is_pinned() and not OPERAND.is_pinned()


def test_a_launch_refuses_a_tensor_of_the_host():
    with emulating("gfx950"), pytest.raises(ValueError, match="`out` of follow is not on the emulated GPU"):
        follow[(1,)](OPERAND.long(), torch.zeros(1))


def test_a_descriptor_takes_a_reinterpreted_tensor():
    with emulating("gfx950"):
        words, tile = torch.ones(8, 8, dtype=torch.int32, device="cuda"), torch.empty(8, 8, device="cuda")
        copy_tile[(1,)](TensorDescriptor(triton.reinterpret(words, tl.uint32), [8, 8], [8, 1], [8, 8]), tile)
    assert (tile == 1).all()

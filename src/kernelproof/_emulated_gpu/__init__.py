"""Makes Python code see an AMD GPU, so that it takes its GPU path, and sends its launches to the emulator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kernelproof._imports import once_imported

from . import flydsl, torch_cuda, triton_compiler, triton_driver
from .gpu import Gpu, activated
from .tensors import OnGpu


@contextmanager
def emulating(gpu: Gpu | str) -> Iterator[Gpu]:
    """Runs the block on this GPU, or on one of this architecture."""
    gpu = Gpu(gpu) if isinstance(gpu, str) else gpu
    with ExitStack() as stack:
        stack.enter_context(activated(gpu))
        stack.enter_context(once_imported("triton", lambda triton: triton_driver.installed(triton, gpu)))
        stack.enter_context(once_imported("triton", lambda triton: triton_compiler.guarded(triton, gpu)))
        stack.enter_context(flydsl.hooked(gpu.architecture))
        if gpu.claims_tensors:
            stack.enter_context(torch_cuda.patched(gpu))
        stack.enter_context(OnGpu(gpu))
        yield gpu

"""Running a few lines of assembly in the emulator. Triton's copy of LLVM assembles and links them."""

import functools

import numpy as np
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from kernelproof._emulator import code_object
from kernelproof._emulator.memory import GlobalMemory, Scratch
from kernelproof._emulator.program import Program
from kernelproof._emulator.scheduler import Order, Scheduler
from kernelproof._emulator.shared_memory import Lds
from kernelproof._emulator.syntax import EXEC, parse_operand
from kernelproof._emulator.waves import Batch, Rounding, Waves

IEEE_MODE = 0x3F0  # as compilers set it: round to nearest, keep subnormals, clamp NaN to zero, IEEE
_KERNEL = """
.amdgcn_target "amdgcn-amd-amdhsa--{architecture}"
.text
.globl k
.p2align 8
.type k,@function
k:
{body}
s_endpgm
.Lfunc_end0:
.size k, .Lfunc_end0-k
.rodata
.p2align 6
.amdhsa_kernel k
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_group_segment_fixed_size {lds}
.amdhsa_float_denorm_mode_32 3
.amdhsa_next_free_vgpr 512
.amdhsa_next_free_sgpr 96
.amdhsa_accum_offset 256
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: k, .symbol: k.kd, .kernarg_segment_size: {bytes}, .kernarg_segment_align: 8, .wavefront_size: 64,
     .group_segment_fixed_size: {lds}, .private_segment_fixed_size: 0, .sgpr_count: 96, .vgpr_count: 512,
     .max_flat_workgroup_size: 1024, .args: [{arguments}]}}
.end_amdgpu_metadata
"""


@functools.cache
def assemble(body, architecture="gfx950", pointers=0, lds=0):
    """Gives a code object whose kernel takes so many pointers, at s[0:1], and has its workgroup in s2."""
    arguments = ", ".join(
        f"{{.offset: {8 * i}, .size: 8, .value_kind: global_buffer}}" for i in range(pointers)
    )
    text = _KERNEL.format(
        architecture=architecture, body=body, lds=lds, bytes=8 * pointers, arguments=arguments
    )
    llvm.init_targets()
    backend = make_backend(GPUTarget("hip", architecture, 64))
    return backend.make_hsaco(text, {}, backend.parse_options({"enable_fp_fusion": True}))


def execute(body, registers, architecture="gfx950", mode=IEEE_MODE, other_rounding=False, lds=0, regions=()):
    """Runs code without branches on one wave of each of N workgroups, and gives the `Waves` at its end.

    `registers` maps names such as v1, a0, s4, vcc_lo, exec_hi or scc to 32-bit values: [N, 64] for a vector
    register, and [N] or one number for a scalar one.
    """
    code = code_object.load(assemble(body, architecture))
    groups = max([len(each) for each in registers.values() if np.ndim(each)], default=1)
    batch = Batch(GlobalMemory(regions), Lds(groups, lds), Scratch(groups, 64, 64), Rounding(other_rounding))
    waves = Waves(batch, np.arange(groups), np.arange(1), code.kernel("k").entry, mode)
    waves.write_mask(EXEC, np.ones((1, 1, 64), bool))
    for name, value in registers.items():
        operand = parse_operand(name)
        bits = np.array(value, np.uint32) if isinstance(value, int | list) else value.view(np.uint32)
        if operand.kind == "vector":
            waves.vectors[operand.value] = bits.reshape(-1, 1, 64)
        else:
            waves.write_scalar(operand.value, bits.reshape(-1, 1, 1))
    with np.errstate(all="ignore"):
        Scheduler(Program(code), Order.IN_STEP, 1 << 30, lambda: None).run(iter([waves]))
    return waves


def read(waves, name, dtype=np.uint32):
    """Gives a register as [N, 64], or as [N] if it is a scalar one."""
    operand = parse_operand(name)
    if operand.kind == "vector":
        return np.broadcast_to(waves.vectors[operand.value], waves.shape)[:, 0].copy().view(dtype)
    return np.broadcast_to(waves.scalars[operand.value], (waves.shape[0], 1, 1)).ravel().copy().view(dtype)

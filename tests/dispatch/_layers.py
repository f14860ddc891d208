"""Each module with its inputs, and what it must compute, written out apart from the product."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from kernelproof.kernels import _torch, dispatch
from kernelproof.testing import assert_reached

OPERATIONS = ["kda_input", "latent_tail_fp8", "latent_tail_bf16", "mla_gate"]
PACKED = OPERATIONS[:2]
_MODULES = {
    "kda_input": (dispatch.KDAProjection, {"fp8": True}),
    "latent_tail_fp8": (dispatch.LatentTail, {"fp8": True}),
    "latent_tail_bf16": (dispatch.LatentTail, {}),
    "mla_gate": (dispatch.MLAGate, {}),
}
# Tensors on a weight's memory, whose writes leave the weight's version as it is.
ALIASES = {
    "rows": lambda weight: weight.data[:32],
    "narrow": lambda weight: weight.data.narrow(1, 64, 64),
    "one element": lambda weight: weight.data[17, 5],
    "storage": lambda weight: weight.new_empty(0).set_(weight.untyped_storage()),
}


def random(shape, seed, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(device)


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.detach().contiguous().view(torch.uint8), b.detach().contiguous().view(torch.uint8)
    )


@dataclass
class Layer:
    operation: str
    module: torch.nn.Module
    inputs: list

    @classmethod
    def empty(cls, operation, sizes=(128, 44), **options):
        module_type, defaults = _MODULES[operation]
        module = module_type(*sizes, **{"kernel": "torch", **defaults, **options})
        n, k = module.weight.shape
        device = "cpu" if module.weight.is_meta else module.weight.device
        inputs = [random((1, k), 100, device), random((1, n), 101, device)]
        return cls(operation, module, inputs[: 1 if operation == "kda_input" else 2])

    @classmethod
    def loaded(cls, operation, sizes=(128, 44), **options):
        layer = cls.empty(operation, sizes, **options)
        layer.module.load_state_dict(layer.weights(0))
        return layer

    def weights(self, seed):
        return {
            name: random(tensor.shape, seed, self.inputs[0].device) / (32 if name == "weight" else 1)
            for name, tensor in self.module.state_dict().items()
        }

    def unfused(self):
        module, x = self.module, self.inputs[0]
        if self.operation == "kda_input":
            return F.pad(F.linear(x, module.weight), (0, -len(module.weight) % 16))
        if self.operation == "mla_gate":
            return torch.sigmoid(F.linear(x, module.weight)) * self.inputs[1]
        inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + module.epsilon)
        normed = (x.float() * inverse_rms * module.rms_weight.float()).to(x.dtype)
        return F.linear(normed, module.weight) + self.inputs[1]

    def fused(self, kernels=_torch):
        """The kernel's result on the weights that the module has now."""
        module, kernel = self.module, getattr(kernels, self.operation)
        if self.operation == "kda_input":
            return kernel(*self.inputs, *_torch.prepack_group64(module.weight))
        if self.operation == "mla_gate":
            return kernel(self.inputs[0], module.weight, self.inputs[1])
        weights = _torch.prepack_row(module.weight) if self.operation in PACKED else [module.weight]
        return kernel(*self.inputs, module.rms_weight, *weights, module.epsilon)

    def assert_fast(self, name="torch", kernels=_torch):
        with assert_reached(name, self.operation):
            result = self.module(*self.inputs)
        assert self.module.last_path.kernel == name
        assert same_bits(result, self.fused(kernels))

    def assert_unfused(self, reason):
        result = self.module(*self.inputs)
        assert self.module.last_path.kernel is None
        assert reason in self.module.last_path.reason
        assert same_bits(result, self.unfused())
        return result

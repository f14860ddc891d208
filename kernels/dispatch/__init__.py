"""Layers that run a fast kernel for its exact contract only, and the unfused BF16 expression otherwise."""

from kernelproof.kernels.dispatch._layers import KDAProjection, LatentTail, MLAGate

__all__ = ["KDAProjection", "LatentTail", "MLAGate"]

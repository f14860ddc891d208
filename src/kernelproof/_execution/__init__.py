"""Calling kernels. Only the modules that run beside a kernel import torch."""

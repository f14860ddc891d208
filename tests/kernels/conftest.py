import pytest
import torch

from kernelproof.kernels import _interpreter

if not torch.cuda.is_available():
    _interpreter.install()


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"

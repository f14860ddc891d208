from contextlib import nullcontext

import pytest
import torch

from kernelproof._emulated_gpu import emulating


@pytest.fixture
def device():
    with nullcontext() if torch.cuda.is_available() else emulating("gfx950"):
        yield "cuda"

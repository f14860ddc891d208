"""The register of faults from public bug reports, which the files of faults/ fill.

Each is written anew as a torch or Triton kernel, whose docstring says what is wrong.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from kernelproof._matching.assertion import match
from kernelproof._running.options import Options
from support.running import run_here, small_contract

FP8 = torch.float8_e4m3fn
FAULTS = {}
_SHAPES = {
    "gemm_row": "{ m = 19, n = 70, k = 203 }, { m = 40, n = 131, k = 64 }",
    "gemm_group64": "{ m = 3, n = 70, k = 256 }, { m = 19, n = 33, k = 384 }",
    "gemm_w8a8": "{ m = 19, n = 70, k = 203 }, { m = 40, n = 33, k = 64 }",
    "gemm_w8a8_block": "{ m = 5, n = 131, k = 384 }, { m = 19, n = 40, k = 256 }",
    "add_rms_norm_in_place": "{ m = 19, k = 203 }, { m = 4, k = 640 }",
    "quantize_token": "{ m = 33, k = 203 }, { m = 4, k = 640 }",
    "quantize_group128": "{ m = 33, k = 256 }, { m = 4, k = 640 }",
}


@dataclass
class Fault:
    report: str
    kernel: object
    against: object  # a built-in contract's name, or a reference
    example: object = None

    def result(self, folder):
        if isinstance(self.against, str):
            contract = small_contract(folder, self.against, shapes=_SHAPES.get(self.against))
            return run_here(contract, self.kernel)
        torch.manual_seed(0)
        return match(self.kernel, self.against, self.example(), {}, False, Options())[0]


def fault(report, against, example=None):
    def register(kernel):
        FAULTS[kernel.__name__] = Fault(report, kernel, against, example)
        return kernel

    return register


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def load_all():
    for path in sorted((Path(__file__).parent / "faults").glob("*.py")):
        import_module(f"diagnosis.faults.{path.stem}")

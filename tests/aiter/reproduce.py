"""Runs the reproducers of docs/aiter-defects.md, on any GPU or in the interpreter."""

import doctest
import sys
from pathlib import Path

import torch

from kernelproof.kernels import _interpreter
from kernelproof.kernels._aiter import off_rocm, package

if not torch.cuda.is_available():
    _interpreter.install()
if not (torch.version.hip and torch.cuda.is_available()):
    for name in ("gemm_a16w8_blockscale", "gemm_a8w8", "quant", "unified_attention"):
        off_rocm.import_module(package.locate(), f"aiter.ops.triton.{name}")
page = Path(__file__).parents[2] / "docs" / "aiter-defects.md"
failed, tried = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
print(f"{tried - failed} of {tried} statements gave the output shown")
sys.exit(bool(failed) or not tried)

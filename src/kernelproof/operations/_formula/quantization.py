"""What quantizing the weights of a formula's operands has lost."""

from dataclasses import replace

import numpy as np

from kernelproof.oracles._tape.block_formats import from_bytes
from kernelproof.oracles._tape.dtypes import IN_BYTES, widen
from kernelproof.oracles._tape.evaluate import exact_results
from kernelproof.oracles._tape.moves import spread
from kernelproof.oracles._tape.packed import Packed

from .._operation import Formula, Numerics, Operands, Quantization, Reference
from .operands import BankOperands, Signature


def quantization(
    signature: Signature, formula: Formula, operands: Operands, reference: Reference, numerics: Numerics
) -> Quantization:
    """Compares the first matrix with its original, and the first output with that of unquantized operands."""
    assert operands.original is not None
    name, arguments = signature.matrices[0], operands.arguments
    codes, rows = arguments[name], len(operands.original)
    packed, unquantized = Packed(codes.reshape(rows, -1)), {name: operands.original.reshape(codes.shape)}
    if scales := signature.scales_of(name):
        declared, k = signature.operands[scales], codes.shape[-1]
        *sides, width = declared.block
        runs, width = (k, width) if width and k % width else (k // (width or k), 1)
        stored = widen(from_bytes(arguments[scales], IN_BYTES.get(declared.dtype)))
        scale = spread(stored, (*codes.shape[:-1], runs), (*sides, width))
        packed = replace(packed, scale=np.broadcast_to(scale, (*codes.shape[:-1], runs)).reshape(rows, runs))
        unquantized[scales] = np.ones_like(arguments[scales])
    unquantized = operands.unquantized if isinstance(operands, BankOperands) else arguments | unquantized
    tape = formula.trace(list(arguments.values()), numerics)
    outputs = exact_results(tape, list(unquantized.values()))[0], reference.outputs[0].value
    return Quantization(operands.original, packed, outputs)

"""Scaling one operand by a power of two, and others so that no sum or function hides it."""

from collections.abc import Sequence

import numpy as np

from kernelproof.oracles._formats import F16
from kernelproof.oracles._tape.dtypes import is_integer
from kernelproof.oracles._tape.model import Step, Tape

# Each of these steps scales as these powers of its inputs. Any other needs its inputs to be scaled alike.
_POWERS = {
    "multiply": (1, 1),
    "dot": (1, 1),
    "quotient": (1, -1),
    "divide": (1, -1),
    "sqrt": (0.5,),
    "rsqrt": (-0.5,),
    "attention": (0, 0, 1, 0, 0, 1),
}
_MOST_UNBALANCED = 20
_COMPARISONS = ("greater", "at_least", "equal")


def balanced(tape: Tape, operand: int, exponent: int, others: Sequence[int]) -> dict[int, int]:
    """Gives exponents for this operand and the others, under which every step is only scaled.

    Where there are none, it gives those that come nearest, and keeps to what an exponential can be judged at.
    """
    conditions = np.array(_conditions(tape))
    shares = np.linalg.lstsq(conditions[:, others], -conditions[:, operand])[0]
    if not np.allclose(conditions[:, others] @ shares, -conditions[:, operand]):
        exponent = min(exponent, _MOST_UNBALANCED)
    found = np.rint(exponent * shares).clip(-64, 64).astype(int).tolist()
    return dict(zip(others, found, strict=True)) | {operand: exponent}


def _conditions(tape: Tape) -> list[np.ndarray]:
    """Gives the combinations of the operands' exponents that must be zero."""
    count = sum(step.op == "operand" for step in tape.steps)
    nothing, each_alone = np.zeros(count), np.eye(count)
    powers: dict[int, np.ndarray] = {}  # of the operands, for each step whose size matters
    conditions = [nothing]
    for index, step in enumerate(tape.steps):
        inputs, known = (
            [powers.get(i, nothing) for i in step.inputs],
            [powers[i] for i in step.inputs if i in powers],
        )
        if step.op == "attention":
            conditions.append(inputs[0] + inputs[1] + inputs[3] + inputs[4])
            conditions += inputs[6:]  # its sinks, which are logits themselves
            inputs = inputs[:6]
        if step.op in _POWERS:
            power = np.array(_POWERS[step.op]) @ inputs
        elif step.kind.approximate or (step.op == "round" and (step.is_fp8 or step.dtype == F16)):
            conditions += known
            power = nothing
        else:
            conditions += [each - known[0] for each in known[1:]]
            power = each_alone[step.detail] if step.op == "operand" else [*known, nothing][0]
        if _has_a_size(step):
            powers[index] = power
    return conditions


def _has_a_size(step: Step) -> bool:
    """Says whether scaling means anything for a step. It does not for an index, a mask or a zero."""
    is_zero = step.op == "constant" and not np.any(np.nan_to_num(step.detail, posinf=0, neginf=0))
    return not (is_zero or is_integer(step.dtype) or step.op in _COMPARISONS)

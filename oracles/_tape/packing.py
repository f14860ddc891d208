"""Rewriting a tape so that its products read dequantized weights from their codes and scales."""

from dataclasses import replace

from .model import Step, Tape

_UNUSED = Step("constant", (), (), None, 0.0)


def with_packed_weights(tape: Tape) -> Tape:
    """Gives the rewritten tape, with the same numbering. Steps that are no longer needed are left empty."""
    steps = list(tape.steps)
    as_weights = {step.inputs[1] for step in steps if step.op == "dot"}
    otherwise = {each for step in steps for each in step.inputs[: 1 if step.op == "dot" else None]}
    for index in as_weights - otherwise - set(tape.outputs):
        steps[index] = _packed(steps[index], tape) or steps[index]
    needed = replace(tape, steps=tuple(steps)).sources(*tape.outputs)
    kept = (step if index in needed or step.op == "operand" else _UNUSED for index, step in enumerate(steps))
    return replace(tape, steps=tuple(kept))


def _packed(step: Step, tape: Tape) -> Step | None:
    """Gives the step that stands for a dequantized matrix, if this is one. Its detail is the block."""
    if step.op != "multiply" or len(step.shape) != 2:
        return None
    codes, spread = (tape.steps[each] for each in step.inputs)
    if spread.op != "spread" or not (_is_stored(step.inputs[0], tape) and _is_stored(spread.inputs[0], tape)):
        return None
    (n, k), (height, width) = step.shape, spread.detail[1]
    if codes.shape != spread.detail[0] or k % (width or k):
        return None
    return Step(
        "packed", (step.inputs[0], spread.inputs[0]), step.shape, None, (height or n, width or k), step.text
    )


def _is_stored(index: int, tape: Tape) -> bool:
    """Says whether a step is an operand or a part of one, such as one expert of a stack."""
    return tape.steps[tape.origin(index)].op == "operand"

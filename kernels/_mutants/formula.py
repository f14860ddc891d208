"""The catalogue of an operation that a formula defines: its steps in float32 torch, with one changed.

A tape is plain data here: none of the rules by which an oracle evaluates it is called.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from kernelproof.kernels._mutants import formula_blocks, formula_changes, formula_indices
from kernelproof.kernels._mutants.formula_steps import KEEP_DTYPE, as_returned, compute, torch_dtype
from kernelproof.kernels._mutants.mutant import Mutant, Step

Trace = Callable[..., Any]  # from the operands to a tape


@dataclass(frozen=True)
class _Kernel:
    """A kernel that traces the formula for its operands, and runs the steps in torch."""

    trace: Trace
    # By a step's op, or its op and text: what takes the step and its inputs, in the place of `compute`.
    changed: Mapping[Any, Step] = field(default_factory=dict)
    chosen: Mapping[int, torch.Tensor] = field(default_factory=dict)  # see `given`
    least_amax: float = 0.0  # a smaller one, if it is not zero, gives NaN codes

    def given(self, outputs: Mapping[int, torch.Tensor]) -> "_Kernel":
        """Gives this kernel with another's choice for some outputs, by their positions."""
        return replace(self, chosen=outputs)

    def changing(self, steps: Mapping[Any, Step]) -> "_Kernel":
        return replace(self, changed=steps)

    def __call__(self, *operands: Any) -> Any:
        tape = self.trace(*operands)
        device = next(each.device for each in operands if torch.is_tensor(each))
        values: list[torch.Tensor] = []
        chosen = {tape.chosen_at(position): each.float() for position, each in self.chosen.items()}
        for index, step in enumerate(tape.steps):
            inputs = [values[each] for each in step.inputs]
            if step.op in ("operand", "constant"):
                given = operands[step.detail] if step.op == "operand" else step.detail
                inputs = [given if torch.is_tensor(given) else torch.tensor(np.float32(given), device=device)]
            function = self.changed.get((step.op, step.text), self.changed.get(step.op, compute))
            if step.op == "operand" and (step.is_fp8 or index in tape.in_place):  # which nothing flushes
                function = self.changed.get((step.op, step.text), compute)
            if function is not compute or step.op not in KEEP_DTYPE:
                inputs = [each.float() for each in inputs]
            if index in tape.casts and (amaxes := tape.sources(index).intersection(tape.amaxes)):
                # As a formula is written, a tiny amax may give 0 / 0 or 0 × ∞, which no sound kernel does.
                spoilt = any(((values[i] > 0) & (values[i] < self.least_amax)).any() for i in amaxes)
                inputs = [inputs[0] * torch.nan if spoilt else inputs[0].nan_to_num()]
            value = chosen[index].reshape(step.shape) if index in chosen else function(step, *inputs)
            if index in tape.scales and index not in chosen:
                value = self._kept_normal(value, values[tape.scales[index]], torch_dtype(step.dtype))
            values.append(value.expand(step.shape))
        outputs = [as_returned(values[i], tape.steps[i].dtype) for i in tape.outputs]
        new = [outputs.pop() for _ in tape.in_place]
        outputs = [each.clone(memory_format=torch.contiguous_format) for each in outputs]
        for position, contents in zip(reversed(tape.in_place), new, strict=True):
            operands[position].copy_(contents)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _kept_normal(self, scale: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Raises a subnormal scale to a normal one. A mutant keeps the scale that it gives to zeros."""
        raised = scale.where(scale.abs() >= 2.0**-126, 2.0**-24 if dtype == torch.float16 else 2.0**-126)
        is_mutant = any(isinstance(key, tuple) for key in self.changed)
        return raised.where(amax.reshape(scale.shape) > 0, scale) if is_mutant else raised


def mutants(trace: Trace, tapes: Sequence[Any]) -> Iterator[Mutant]:
    """Yields the derived kernels, the plain one first. `tapes` are those at the contract's shapes."""
    yield Mutant("sound", "plain", _Kernel(trace))
    for name, changed in formula_changes.sound_changes([step for tape in tapes for step in tape.steps]):
        yield Mutant("sound", name, _Kernel(trace, changed))
    if any(_is_of_an_operand(tapes[0], amax) for amax in tapes[0].amaxes):
        for words, least in (("largest / amax overflows", 2.0**-121), ("amax is subnormal", 2.0**-126)):
            yield Mutant(
                "scale", f"NaN codes where {words}", _Kernel(trace, least_amax=least), by_value=False
            )
    yield from formula_indices.of_operands(_Kernel(trace), tapes)
    found = {
        (step.op, step.text, words): (kind, function)
        for tape in tapes
        for index, step in enumerate(tape.steps)
        for kind, words, function in (
            *formula_changes.faults(tape, index),
            *formula_indices.faults(tape, index),
            *formula_blocks.faults(tape, index),
        )
    }
    names = Counter((text, words) for _, text, words in found)
    for (op, text, words), (kind, function) in found.items():
        part = f" (its {op})" if names[text, words] > 1 else ""  # one torch operator may be several steps
        yield Mutant(kind, f"`{text}`{part} {words}", _Kernel(trace, {(op, text): function}))


def _is_of_an_operand(tape: Any, amax: int) -> bool:
    """Says whether it is the amax of an operand itself, of a type that has tiny values."""
    source = tape.steps[tape.origin(amax, "max", "absolute")]
    return source.op == "operand" and source.dtype.name in ("bfloat16", "float32")

"""The catalogue of an operation that a formula defines: its steps in float32 torch, with one changed.

A tape is plain data here. Each of its `steps` has `op`, `inputs`, `shape`, `dtype`, `detail` and `text`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelproof.kernels._mutants import formula_changes
from kernelproof.kernels._mutants.formula_steps import DTYPES, compute
from kernelproof.kernels._mutants.variant import Step, Variant

Trace = Callable[[Sequence[tuple[int, ...]]], Any]  # from the shapes of the operands to a tape


@dataclass(frozen=True)
class _Kernel:
    trace: Trace
    fp8: torch.dtype
    # By a step's op, or its op and text: what takes the step and its inputs, in the place of `compute`.
    changed: Mapping[Any, Step] = field(default_factory=dict)
    chosen: Mapping[int, torch.Tensor] = field(default_factory=dict)
    least_amax: float = 0.0  # a smaller one, if it is not zero, gives NaN codes

    def given(self, outputs: Mapping[int, torch.Tensor]) -> "_Kernel":
        """With another kernel's choice for some of its outputs, by their positions."""
        return replace(self, chosen=outputs)

    def __call__(self, *operands: Any) -> Any:
        tape = self.trace([tuple(getattr(each, "shape", ())) for each in operands])
        values: list[torch.Tensor] = []
        chosen = {tape.outputs[position]: each.float() for position, each in self.chosen.items()}
        for index, step in enumerate(tape.steps):
            inputs = [values[each] for each in step.inputs]
            if step.op in ("operand", "constant"):
                given = operands[step.detail] if step.op == "operand" else step.detail
                inputs = [
                    given if torch.is_tensor(given) else operands[0].new_full((), given, dtype=torch.float32)
                ]
            function = self.changed.get((step.op, step.text), self.changed.get(step.op, compute))
            if index in tape.casts and (amaxes := tape.sources(index).intersection(tape.amaxes)):
                # As a formula is written, a tiny amax may give 0 / 0 or 0 × ∞, which no sound kernel does.
                spoilt = any(((values[i] > 0) & (values[i] < self.least_amax)).any() for i in amaxes)
                inputs = [inputs[0] * torch.nan if spoilt else inputs[0].nan_to_num()]
            value = chosen[index] if index in chosen else function(step, self.fp8, *inputs)
            if index in tape.scales and index not in chosen:
                value = self._kept_normal(value, values[tape.scales[index]], DTYPES[step.dtype])
            values.append(value.expand(step.shape))
        dtypes = DTYPES | {"fp8": self.fp8}
        outputs = [values[i].to(dtypes[tape.steps[i].dtype], copy=True).contiguous() for i in tape.outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _kept_normal(self, scale: torch.Tensor, amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A mutant, whose keys are pairs, keeps the scale that it gives a group of zeros."""
        raised = scale.where(scale.abs() >= 2.0**-126, 2.0**-24 if dtype == torch.float16 else 2.0**-126)
        is_mutant = any(isinstance(key, tuple) for key in self.changed)
        return raised.where(amax.reshape(scale.shape) > 0, scale) if is_mutant else raised


def variants(trace: Trace, tapes: Sequence[Any], fp8: torch.dtype) -> Iterator[Variant]:
    """The plain kernel first. `tapes` are the formula's at the contract's shapes."""
    yield Variant("sound", "plain", _Kernel(trace, fp8))
    ops = {step.op for tape in tapes for step in tape.steps}
    for name, changed in formula_changes.SOUND.items():
        if ops.intersection(changed):
            yield Variant("sound", name, _Kernel(trace, fp8, changed))
    if any(_is_of_an_operand(tapes[0], amax) for amax in tapes[0].amaxes):
        for words, least in (("largest / amax overflows", 2.0**-121), ("amax is subnormal", 2.0**-126)):
            yield Variant(
                "scale", f"NaN codes where {words}", _Kernel(trace, fp8, least_amax=least), by_value=False
            )
    found = {
        (step.op, step.text, words): (kind, function)
        for tape in tapes
        for index, step in enumerate(tape.steps)
        for kind, words, function in formula_changes.faults(tape, index, fp8)
    }
    for (op, text, words), (kind, function) in found.items():
        yield Variant(kind, f"`{text}` {words}", _Kernel(trace, fp8, {(op, text): function}))


def _is_of_an_operand(tape: Any, amax: int) -> bool:
    """Whether it is the amax of an operand itself, of a type that has tiny values."""
    source = tape.steps[tape.origin(amax, "max", "absolute")]
    return source.op == "operand" and source.dtype in ("bf16", "f32")

"""The faults of a mixture of experts that no single step of its formula has, and further sound kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels._mutants.floats import truncated, via_bf16, via_f16
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Change, Mutant, Step, same, with_changes
from kernelproof.kernels._mutants.needs import Needs, more_than
from kernelproof.kernels._torch.block_formats import TO_WHOLE, dequantize_fp4
from kernelproof.kernels._validate import MX_BLOCK

# By the bits of an element: its largest value, its bits of mantissa, and the exponents of its normal values.
_ELEMENTS = {4: (6.0, 1, 0, 2), 8: (448.0, 3, -6, 8)}


@dataclass(frozen=True)
class _Quantizer:
    """Gives values as they come back from MX blocks. A mantissa of the amax past `step` raises the scale."""

    bits: int
    step: Step | float
    block: int = MX_BLOCK
    amax: Step = lambda blocks: blocks.abs().amax(-1, True)
    to_whole: Step = torch.round
    saturates: bool = True

    def __call__(self, values: Tensor) -> Tensor:
        largest, mantissa_bits, least, most = _ELEMENTS[self.bits]
        k = values.shape[1]
        blocks = torch.nn.functional.pad(values, (0, -k % self.block)).unflatten(1, (-1, self.block))
        half, exponent = torch.frexp(self.amax(blocks))
        is_past = 2 * half > (self.step(half) if callable(self.step) else self.step)
        scale = (exponent - 1 - most + is_past).clamp(min=-126).float().exp2()
        ratio = (blocks / scale).clamp(-largest, largest) if self.saturates else blocks / scale
        unit = ((torch.frexp(ratio).exponent - 1).clamp(min=least) - mantissa_bits).float().exp2()
        return (self.to_whole(ratio.abs() / unit) * unit * scale).copysign(ratio).flatten(1)[:, :k]


def _by_rceil(bits: int, **steps: Any) -> _Quantizer:
    return _Quantizer(bits, 1.5 if bits == 4 else 1.75, **steps)


def _swiglu(gate: Tensor, up: Tensor, alpha: float = 1.0) -> Tensor:
    return gate * (alpha * gate).sigmoid() * up


def _gelu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.gelu(gate.double(), approximate="tanh").float() * up


def _situ(gate: Tensor, up: Tensor, of_gate: float = 4, of_up: float = 25, tanh: Step = torch.tanh) -> Tensor:
    return of_gate * tanh(gate / of_gate) * gate.sigmoid() * of_up * tanh(up / of_up)


def _clamped(
    gate: Tensor,
    up: Tensor,
    alpha: float = 1.702,
    of_gate: tuple[float, float] = (-torch.inf, 7),
    of_up: tuple[float, float] = (-7, 7),
) -> Tensor:
    return _swiglu(gate.clamp(*of_gate), up.clamp(*of_up) + 1, alpha)


def _halves(gate_up: Tensor) -> tuple[Tensor, ...]:
    return gate_up.chunk(2, dim=1)


def _alternating(gate_up: Tensor) -> tuple[Tensor, ...]:
    return gate_up[:, ::2], gate_up[:, 1::2]


def _weighted(down: Tensor, bias: Tensor | float, weights: Tensor) -> Tensor:
    return (down + bias) * weights


def _in_turn(terms: Tensor, each: Step = via_bf16) -> Tensor:
    """Adds the terms [tokens, terms, columns] one after another, with the total going through `each`."""
    total = torch.zeros_like(terms[:, 0])
    for term in terms.unbind(1):
        total = each(total + each(term))
    return total


def _worst_order(terms: Tensor) -> Tensor:
    return _in_turn(terms.sort(dim=1).values)


@dataclass(frozen=True)
class _Mixture:
    """The experts as a record of steps, each of which takes and gives float32."""

    activate: Step
    split: Step
    of_x: Step = same
    of_hidden: Step = same
    of_gate_up: Step = same
    route: Step = lambda weights, ids: (weights, ids)
    taken: Step = same  # of the rows of an expert's tokens
    scale_of: Step = lambda scales, expert: scales[expert]
    bias_of: Step = lambda biases, expert: biases[expert]
    before_down: Step = same  # takes the hidden values, and the routing's weights
    run: int | None = None  # hidden channels whose share is a term of its own
    weigh: Step = _weighted
    add: Step = lambda terms: terms.sum(1)

    def __call__(
        self, x: Tensor, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor, *rest: Tensor
    ) -> Tensor:
        (weights, ids), biases = self.route(*rest[-2:]), rest[:-2]
        tokens, n = self.of_x(x.float()), 2 * w2.shape[2]
        runs = [slice(start, start + (self.run or n)) for start in range(0, n, self.run or n)]
        terms = tokens.new_zeros(*ids.shape, len(runs), x.shape[1])
        for expert in ids.unique().tolist():
            rows, slots = self.taken((ids == expert).nonzero()).T
            first, second = [self.bias_of(each, expert) for each in biases] or (0.0, 0.0)
            gate_up, down = (
                dequantize_fp4(codes[expert], self.scale_of(scales, expert))
                for codes, scales in ((w1, w1_scale), (w2, w2_scale))
            )
            hidden = self.activate(*self.split(self.of_gate_up(tokens[rows] @ gate_up.T + first)))
            own = weights[rows, slots, None]
            hidden = self.of_hidden(self.before_down(hidden, own))
            for i, run in enumerate(runs):
                terms[rows, slots, i] = self.weigh(hidden[:, run] @ down[:, run].T, second * (i == 0), own)
        return self.add(terms.flatten(1, 2)).to(x.dtype)


def _routed(name: str, needs: Needs, route: Step) -> Change:
    return Change("indexing", name, needs, route=route)


def _by_tile(tile: int, rows: Tensor) -> Tensor:
    """Keeps the whole tiles of an expert that has more than one."""
    return rows[: max(len(rows) // tile * tile, tile)]


def _last_block_repeats(scales: Tensor, expert: int) -> Tensor:
    return torch.cat([scales[expert, :, :-1], scales[expert, :, -2:][:, :1]], 1)


_SEVERAL_EXPERTS, _SEVERAL_SLOTS = more_than(experts=1), more_than(top_k=1)
_OF_ANY = (
    Change("sound", "adds the experts in bf16, as atomics do", add=_in_turn),
    Change("sound", "adds the experts in bf16, in the worst order", add=_worst_order),
    Change("sound", "adds each run of 128 hidden channels by atomics", run=128, add=_worst_order),
    Change(
        "sound",
        "stores every intermediate in bf16",
        of_gate_up=via_bf16,
        before_down=via_bf16,
        weigh=lambda down, bias, weights: via_bf16(via_bf16(down + bias) * weights),
    ),
    _routed("the weights are those of the sorted ids", _SEVERAL_SLOTS, lambda w, ids: (w, ids.sort().values)),
    _routed(
        "a token takes its neighbour's weights", more_than(m=1, top_k=1), lambda w, ids: (w.roll(1, 0), ids)
    ),
    _routed("ids are held in 8 bits", more_than(experts=256), lambda w, ids: (w, ids & 0xFF)),
    _routed("the last slot is left out", _SEVERAL_SLOTS, lambda w, ids: (w[:, :-1], ids[:, :-1])),
    _routed("slots past the eighth are left out", more_than(top_k=8), lambda w, ids: (w[:, :8], ids[:, :8])),
    _routed(
        "the experts after an empty one move up",
        lambda shape: shape["experts"] > shape["top_k"],
        lambda w, ids: (w, ids.unique(return_inverse=True)[1]),
    ),
    Change(
        "scale",
        "the weights are normalized again",
        route=lambda w, ids: (w / w.sum(1, True).clamp(1e-30), ids),
    ),
    Change("scale", "an expert with a small weight is skipped", route=lambda w, ids: (w * (w > 1e-6), ids)),
    Change("scale", "the weight is applied twice", weigh=lambda down, bias, w: (down + bias) * w * w),
    Change(
        "indexing", "an expert takes no more than 64 tokens", more_than(m=64), taken=lambda rows: rows[:64]
    ),
    Change(
        "indexing", "an expert's last, partial tile is dropped", more_than(m=32), taken=partial(_by_tile, 32)
    ),
    Change(
        "indexing",
        "the 17th token of an expert is dropped",
        more_than(m=16),
        taken=lambda rows: torch.cat([rows[:16], rows[17:]]),
    ),
    Change("scale", "an expert has its neighbour's scales", _SEVERAL_EXPERTS, scale_of=lambda s, e: s[e - 1]),
    Change("scale", "a row has its neighbour's scales", scale_of=lambda s, e: s[e].roll(1, 0)),
    Change(
        "scale", "a row's last block has the scale before it", more_than(k=32), scale_of=_last_block_repeats
    ),
    Change("scale", "scales are held in fp16", scale_of=lambda s, e: s[e].clamp(103, 142)),
    Change("precision", "the hidden values are truncated to bf16", before_down=lambda h, w: truncated(h)),
    Change(
        "precision",
        "each expert's output is stored as E4M3",
        weigh=lambda *parts: _by_rceil(8, block=8)(_weighted(*parts)),
    ),
    Change("precision", "the experts are added in fp16", add=partial(_in_turn, each=via_f16)),
    Change("state", "the last slot overwrites the others", _SEVERAL_SLOTS, add=lambda terms: terms[:, -1]),
)


def _of_activation(name: str, activate: Step, split: Step) -> Iterator[Change]:
    def fault(words: str, wrong: Step) -> Change:
        return Change("nonlinear", words, activate=wrong)

    yield fault("gate and up are swapped", lambda gate, up: activate(up, gate))
    if split is _halves:
        yield Change("indexing", "gate and up rows are taken to alternate", split=_alternating)
        yield fault(
            "gate and up are clamped at 7", lambda gate, up: activate(gate.clamp(max=7), up.clamp(-7, 7))
        )
    if name != "situ":  # which an overflow leaves as it is
        yield Change("precision", "gate and up are stored in fp16", of_gate_up=via_f16)
    else:
        yield Change(
            "sound",
            "takes tanh from a sigmoid",
            activate=partial(_situ, tanh=lambda x: 2 * (2 * x).sigmoid() - 1),
        )
        yield fault("both constants of SiTU are 1", partial(_situ, of_gate=1, of_up=1))
        yield fault("up is capped at 24", partial(_situ, of_up=24))
        yield fault("up is not capped", partial(_situ, of_up=2.0**20))
        yield fault(
            "the sigmoid takes the capped gate", lambda g, u: _situ(4 * (g / 4).tanh(), u, of_gate=2.0**20)
        )
        yield fault(
            "tanh overflows in exp", partial(_situ, tanh=lambda x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1))
        )
    if name == "gpt-oss":
        yield Change("indexing", "gate and up rows are taken to be halves", split=_halves)
        yield fault("alpha is 1.7", partial(_clamped, alpha=1.7))
        yield fault("the gate is not clamped", partial(_clamped, of_gate=(-torch.inf, torch.inf)))
        yield fault("the gate is clamped from below too", partial(_clamped, of_gate=(-7, 7)))
        yield fault("up is not clamped from below", partial(_clamped, of_up=(-torch.inf, 7)))
        yield fault("up is clamped after its 1 is added", partial(_clamped, of_up=(-8, 6)))
        yield Change(
            "scale", "an expert has its neighbour's biases", _SEVERAL_EXPERTS, bias_of=lambda b, e: b[e - 1]
        )
        yield Change(
            "scale", "the down bias is added after the weight", weigh=lambda d, bias, w: d * w + bias
        )


def _of_quantizers(bits: int) -> Iterator[Change]:
    usual = partial(_by_rceil, bits)
    floor, ceil, half, even = (_Quantizer(bits, step) for step in (2, 1, 1.5 - 2.0**-23, 1.75 - 2.0**-23))
    yield Change("sound", "quantizes by the rule floor", of_x=floor, of_hidden=floor)
    yield Change("sound", "quantizes x by even-fp4, and hidden values by half", of_x=even, of_hidden=half)
    yield Change(
        "sound", "quantizes x by ceil, and hidden values through bf16", of_x=ceil, before_down=via_bf16
    )
    wrong = {
        "under the largest signed value": usual(amax=lambda blocks: blocks.amax(-1, True).abs()),
        "under an amax that misses the last element": usual(amax=lambda b: b[..., :-1].abs().amax(-1, True)),
        "by floor without saturating": _Quantizer(bits, 2, saturates=False),
        "by floor and ceil in turn": _Quantizer(
            bits, lambda half: 1 + torch.arange(half.shape[1]).to(half)[:, None] % 2
        ),
    }
    if bits == 4:  # the range of FP8 hides most of what a scale that is too large loses
        wrong |= {f"in blocks of {size}": usual(block=size) for size in (64, 16)}
        doubled = _Quantizer(bits, 1, amax=lambda blocks: 2 * blocks.abs().amax(-1, True))
        wrong["under a scale twice as large as ceil's"] = doubled
    for words, quantizer in wrong.items():
        yield Change("scale", f"x is quantized {words}", more_than(k=32), of_x=quantizer)
        yield Change("scale", f"hidden values are quantized {words}", more_than(n=32), of_hidden=quantizer)
    yield Change(
        "format", "x is quantized with ties toward zero", of_x=usual(to_whole=TO_WHOLE["toward-zero"])
    )
    yield Change(
        "scale",
        "the weight is applied before the hidden values are quantized",
        before_down=lambda hidden, weights: hidden * weights,
        weigh=lambda down, bias, weights: down + bias * weights,
    )


def mixtures(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    words = (request.variant or "").split("-")
    name = "gpt-oss" if request.operation == "moe_mxfp4_gpt_oss" else words[0]
    activations: dict[str, Step] = {"gpt-oss": _clamped, "situ": _situ, "gelu": _gelu}
    steps: dict[str, Any] = {
        "activate": activations.get(name, _swiglu),
        "split": _alternating if name == "gpt-oss" else _halves,
    }
    changes = [*_OF_ANY, *_of_activation(name, **steps)]
    if bits := next((each for each in _ELEMENTS if f"a{each}" in words), None):
        steps |= dict.fromkeys(("of_x", "of_hidden"), _by_rceil(bits))
        changes += _of_quantizers(bits)
    else:
        changes.append(Change("precision", "hidden values are quantized to MXFP8", of_hidden=_by_rceil(8)))
    return with_changes(_Mixture(**steps), changes)

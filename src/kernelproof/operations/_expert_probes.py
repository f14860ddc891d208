"""The probes of a mixture of experts.

On ordinary data its envelope is some percent wide: a hidden value near a tie may take either code, and the
experts may be added in BF16. So in most probes an output reads one hidden value of one expert.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._experts import MoeVariant, activated
from kernelproof.oracles._formats import BF16, E2M1, E8M0, F16, F32, F64, FORMATS
from kernelproof.oracles._layouts import pack
from kernelproof.oracles._microscaling import MXFP4
from kernelproof.oracles._rounding import round_to
from kernelproof.oracles._tape.oracle import results_of

from ._operation import Arguments, Numerics, Probe, Rng

_BLOCK = MXFP4.size
_ONE, _ONE_AND_A_HALF, _THREE, _NEGATIVE = 2, 3, 5, 8  # codes of E2M1, and its sign bit
_STEPS = (1, 1.5, 1.75, 1.9375)  # the mantissas of an amax at which some rule's exponent rises


@dataclass
class ExpertsDraft:
    """Operands for a probe to change, with a code in each byte and with exponents for scales.

    Gate and up are an axis of `w1`.
    """

    mode: MoeVariant
    x: np.ndarray
    w1: np.ndarray
    w1_exponents: np.ndarray
    w1_bias: np.ndarray
    w2: np.ndarray
    w2_exponents: np.ndarray
    w2_bias: np.ndarray
    weights: np.ndarray
    ids: np.ndarray

    @classmethod
    def ordinary(cls, shape: Any, mode: MoeVariant, rng: Rng) -> "ExpertsDraft":
        """Gives normal tokens and every code, under scales that bring gate and up to a few units."""
        m, k, n, count = shape.m, shape.k, shape.n, shape.experts
        weights = rng.uniform(0.2, 1, (m, shape.top_k))
        of_blocks = rng.integers(2, size=(count, k, n // _BLOCK))
        return cls(
            mode,
            rng.standard_normal((m, k)),
            values.random_bytes((count, 2, n, k), rng) & 15,
            rng.integers(-1, 2, (count, 2, n, k // _BLOCK)) - round(math.log2(k) / 2),
            rng.standard_normal((count, 2, n)),
            values.random_bytes((count, k, n), rng) & 15,
            of_blocks + rng.integers(-2, 2, (count, k, 1)) - round(math.log2(n) / 2) - 2,
            rng.standard_normal((count, k)) / 4,
            weights / weights.sum(axis=1, keepdims=True),
            _routed(rng.random((m, count)), shape.top_k, rng),
        )

    def arguments(self) -> Arguments:
        is_gpt_oss = self.mode.activation == "gpt-oss"

        def stacked(halves: np.ndarray) -> np.ndarray:
            ordered = halves.swapaxes(1, 2) if is_gpt_oss else halves
            return np.ascontiguousarray(ordered).reshape(len(halves), -1, *halves.shape[3:])

        biases = {"w1_bias": stacked(self.w1_bias).astype(F32), "w2_bias": self.w2_bias.astype(F32)}
        return {
            "x": round_to(self.x, self.mode.dtype),
            "w1": stacked(pack(self.w1, E2M1)),
            "w2": pack(self.w2, E2M1),
            "w1_scale": stacked(self.w1_exponents + E8M0.bias).astype(np.uint8),
            "w2_scale": (self.w2_exponents + E8M0.bias).astype(np.uint8),
            **(biases if is_gpt_oss else {}),
            "topk_weights": self.weights.astype(F32),
            "topk_ids": self.ids.astype(np.int32),
        }


def _routed(preference: np.ndarray, top_k: int, rng: Rng) -> np.ndarray:
    """Gives each token the ids of the experts that it prefers most, in a random order."""
    return rng.permuted(np.argsort(-preference, axis=1)[:, :top_k], axis=1)


def _select(rows: np.ndarray, columns: np.ndarray, codes: np.ndarray | int) -> None:
    """Leaves each row one code that is not zero."""
    rows[...] = 0
    np.put_along_axis(rows, columns[..., None], np.broadcast_to(codes, columns.shape)[..., None], -1)


def _read_back(draft: ExpertsDraft, rng: Rng, single: float, shared: float = 0.0) -> None:
    """Gives most outputs to about one of a token's experts.

    The share `single` of the outputs reads one hidden value, and the share `shared` keeps every expert.
    """
    count, k, n = draft.w2.shape
    kind = np.asarray(rng.random(k))
    owned = (rng.random((count, k)) * draft.ids.shape[1] < 1) | (kind >= 1 - shared)
    # The very last element is where a fault at the end of a buffer shows.
    kind[-1], owned[:, -1] = 0, np.arange(count) == draft.ids[-1, -1]
    rows = draft.w2[:, kind < single]
    channels = np.where(rng.random(rows.shape[:2]) < 1 / 16, n - 1, rng.integers(n, size=rows.shape[:2]))
    _select(
        rows, channels, rng.integers(1, 8, channels.shape) + _NEGATIVE * rng.integers(2, size=channels.shape)
    )
    draft.w2[:, kind < single] = rows
    draft.w2 *= owned[..., None]
    draft.w2_bias *= owned * (rng.random(owned.shape) < 0.5)


def _crowded_and_empty(draft: ExpertsDraft, rng: Rng) -> None:
    """Gives one expert no token, and another all if they take several. Every other token has few bits."""
    preference, top_k = rng.random((len(draft.x), len(draft.w1))), draft.ids.shape[1]
    empty, crowded = np.resize(rng.permutation(len(draft.w1)), 2)
    preference[-1, -1] += 1
    preference[:, crowded] += 2 * (top_k > 1)
    preference[:, empty] -= 4
    draft.ids = _routed(preference, top_k, rng)
    draft.x[::2] = values.choose(np.array([-2, -1, -0.5, 0.5, 1, 2]), draft.x[::2].shape, rng)
    _read_back(draft, rng, single=0.5, shared=0.25)


def _same_experts(draft: ExpertsDraft, rng: Rng) -> None:
    """Sends every token to the same experts, the last among them, and leaves all others empty."""
    preference = np.append(rng.random(len(draft.w1) - 1), 1)
    draft.ids = _routed(np.tile(preference, (len(draft.x), 1)), draft.ids.shape[1], rng)
    _read_back(draft, rng, single=0.75)


def _experts_in_turn(draft: ExpertsDraft, rng: Rng) -> None:
    """Deals the tokens out to the experts in turn, so that a sort by expert needs the most padding."""
    draft.ids = np.arange(draft.ids.size).reshape(draft.ids.shape) % len(draft.w1)
    _read_back(draft, rng, single=0.75)


def _one_hot(draft: ExpertsDraft, rng: Rng) -> None:
    """Makes gate and up exact, from far below the activation's bends to far past them.

    In a third of the blocks of hidden values every gate is negative, so that nothing large outweighs them.
    """
    (m, k), (count, _, n, blocks) = draft.x.shape, draft.w1_exponents.shape
    draft.x[...] = 0
    draft.x[np.arange(m), np.append(-1, rng.integers(k, size=m - 1))] = rng.integers(32, 64, m) / 32
    of_blocks = (count, n // _BLOCK, blocks)
    gate, up = rng.choice([-4, -2, -1, -1, 0, 0, 1, 1, 2, 3, 5, 8], (2, *of_blocks))
    is_negative = rng.random(of_blocks) < 1 / 3
    draft.w1_exponents[:, 0] = np.where(is_negative, gate % 3 - 2, gate).repeat(_BLOCK, 1)
    draft.w1_exponents[:, 1] = up.repeat(_BLOCK, 1)
    draft.w1[:, 0] |= is_negative.astype(np.uint8).repeat(_BLOCK, 1).repeat(_BLOCK, 2) * _NEGATIVE
    draft.w1_bias[...] = 0
    draft.w2_exponents -= 6
    _read_back(draft, rng, single=1)
    draft.w2_bias[...] = 0


def _saturated_gate(draft: ExpertsDraft, rng: Rng) -> None:
    """Makes the gate 36 and gives up few bits, so that whole down products have a tight envelope.

    The hidden values are certain, as they lie far from the ties of FP4 and FP8 and from every rule's step.
    """
    (count, _, n, k), signs = draft.w1.shape, _NEGATIVE * rng.integers(2, size=draft.w1.shape[::2])
    draft.x = values.choose(np.array([-3, -1.5, 1.5, 3]), draft.x.shape, rng)
    draft.x[:, 0] = 3
    _select(draft.w1[:, 0], np.zeros((count, n), int), _THREE)
    _select(
        draft.w1[:, 1],
        rng.integers(k, size=(count, n)),
        rng.choice([_ONE_AND_A_HALF, _THREE], (count, n)) + signs,
    )
    saturates_up = draft.mode.activation == "situ" and draft.mode.bits == 16
    draft.w1_exponents[:, 0], draft.w1_exponents[:, 1], draft.w1_bias[...] = 2, 8 if saturates_up else -1, 0
    _read_back(draft, rng, single=0, shared=0.25)


def _ties_in_x(draft: ExpertsDraft, rng: Rng) -> None:
    """Makes gate and up each read one element of x, on a tie and under an amax on or beside a rule's step."""
    (m, k), (count, _, n, _) = draft.x.shape, draft.w1.shape
    smaller = rng.choice([0, 0, 0, 0, 0, 2, 3, 15], k)  # the last makes subnormals of FP8
    smaller[:: _BLOCK - 1] = 0
    sizes = np.ldexp(rng.integers(1, 64, (m, k)) / 32, -smaller).reshape(-1, _BLOCK)
    amax = rng.choice(_STEPS, len(sizes)) + rng.integers(-1, 2, len(sizes)) / 128
    sizes = np.where(sizes > amax[:, None], sizes / 2, sizes)
    may_be_amax = np.tile(smaller == 0, m).reshape(sizes.shape)
    sizes[np.arange(len(sizes)), (rng.random(sizes.shape) * may_be_amax).argmax(axis=1)] = amax
    draft.x = sizes.reshape(m, k) * values.signs((m, k), rng)
    columns = rng.integers(k, size=(count, 2, n))
    _select(draft.w1, columns, _ONE)
    draft.w1_exponents[...], draft.w1_bias[...] = smaller[columns][..., None] + 1, 0
    _read_back(draft, rng, single=1)


@cache
def _beside_ties(activation: str, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives BF16 pairs of gate and up whose hidden value lies just beside a tie, and that value's exponent.

    They are sorted by exponent. The value lies on the side to which the tie itself goes, so a rounding to
    BF16 on the way changes no code.
    """
    rng, count, element = np.random.default_rng(0), 1 << 17, E2M1 if bits == 4 else FORMATS["e4m3"]
    sizes = values.log_uniform((count,), -1, 3, rng), values.log_uniform((count,), -1, 5, rng)
    gate, up = pairs = round_to(np.array(sizes) * values.signs((2, count), rng), BF16)
    (hidden,) = results_of(lambda gate, up: activated(activation, gate, up), element, gate=gate, up=up)
    half, exponent = np.frexp(np.abs(hidden).astype(F64))
    steps = half * 2.0 ** (element.mantissa_bits + 1)
    short_of_tie = (0.5 - np.abs(steps - np.rint(steps))) / steps.clip(min=1)
    fits = (
        (np.rint(steps) % 2 == 0) & (short_of_tie > 2.0**-15) & (short_of_tie < 2.0**-10) & (exponent > -17)
    )
    order = exponent[fits].argsort(kind="stable")
    return pairs.T[fits][order].astype(F64), exponent[fits][order]


def _hidden_near_ties(draft: ExpertsDraft, rng: Rng) -> None:
    """Puts hidden values where an activation that is a little off takes them over a tie.

    Those of a block have one size. The weights hold the four base-4 digits of a gate or an up, and a token's
    block of x adds those up.
    """
    (m, k), (count, _, n, blocks) = draft.x.shape, draft.w1_exponents.shape
    pairs, sizes = _beside_ties(draft.mode.activation, draft.mode.bits)
    size = rng.choice(np.unique(sizes), (count, n // _BLOCK, blocks)).repeat(_BLOCK, 1)
    chosen = pairs[rng.integers(sizes.searchsorted(size), sizes.searchsorted(size, "right"))]
    fraction, exponent = np.frexp(np.moveaxis(chosen, -1, 1))
    shifts = np.repeat(np.array([0, 2, 4, 6, 8], np.uint16), [1, 1, 4, 16, 10])
    digits = (np.abs(fraction) * 256).astype(np.uint16)[..., None] >> shifts & 3
    draft.w1 = (digits + _NEGATIVE * (fraction < 0)[..., None]).astype(np.uint8).reshape(draft.w1.shape)
    draft.w1_exponents, draft.w1_bias[...] = exponent - 7, 0
    is_own = np.arange(k) // _BLOCK == (-1 - np.arange(m)[:, None]) % blocks
    draft.x = is_own * np.where(np.arange(k) % _BLOCK, 4.0, 1.0)
    _read_back(draft, rng, single=1)
    draft.w2_bias[...] = 0


def _cancelling_sums(draft: ExpertsDraft, rng: Rng) -> None:
    """Makes the last block of gate's and up's sums undo a large first one, so that a narrow sum shows."""
    draft.x = values.choose(np.array([-2, -1, -0.5, 0.5, 1, 2]), draft.x.shape, rng)
    if draft.x.shape[1] > 2 * _BLOCK:
        draft.x[:, -_BLOCK:], draft.w1[..., -_BLOCK:] = -draft.x[:, :_BLOCK], draft.w1[..., :_BLOCK]
        draft.w1_exponents[..., [0, -1]] = draft.w1_exponents[..., :1] + 8
    _read_back(draft, rng, single=1)


def _far_apart_scales(draft: ExpertsDraft, rng: Rng) -> None:
    """Gives each output a size of its own, and each block of x one that the weights' scales undo."""
    most_of_x, most_of_output = (12, 4) if draft.mode.dtype == F16 else (60, 90)
    shifts = rng.integers(-8, most_of_x + 1, draft.w1_exponents.shape[-1])
    draft.x *= np.ldexp(1.0, shifts).repeat(_BLOCK)
    draft.w1_exponents -= shifts
    _read_back(draft, rng, single=0.75)
    of_rows = np.asarray(rng.integers(-most_of_output, most_of_output + 1, draft.x.shape[1]))
    draft.w2_exponents += of_rows[:, None]
    draft.w2_bias *= np.ldexp(1.0, of_rows)


def _unusual_weights(draft: ExpertsDraft, rng: Rng) -> None:
    """Gives routing weights that do not add up to one. Some are zero, tiny or large."""
    draft.weights = np.ldexp(draft.weights, rng.choice([0, 0, 0, 1, 3, -10, -30], draft.weights.shape))
    draft.weights[rng.random(draft.weights.shape) < 0.2] = 0
    _read_back(draft, rng, single=0.75)


def _negative_weights(draft: ExpertsDraft, rng: Rng) -> None:
    """Makes every other routing weight negative, from the last on. Such a weight marks no padding."""
    draft.weights.flat[::-2] *= -1
    _read_back(draft, rng, single=0.75)


def _zeros(draft: ExpertsDraft, rng: Rng) -> None:
    """Zeroes whole tokens and blocks. Padded weights have the scale byte 0, as in checkpoints."""
    draft.x[1::3], draft.x[2::3, :_BLOCK] = 0, 0
    _read_back(draft, rng, single=0.5)
    padded = (rng.random(draft.w2_exponents.shape[::2]) < 0.3)[:, None, :]
    for codes, exponents in ((draft.w1, draft.w1_exponents), (draft.w2, draft.w2_exponents)):
        is_zero = rng.random(exponents.shape) < 0.1
        is_zero |= padded.repeat(_BLOCK, 2)[..., None] if codes is draft.w1 else padded
        codes[is_zero.repeat(_BLOCK, -1)], exponents[is_zero] = 0, -E8M0.bias


def _unequal_tokens(draft: ExpertsDraft, rng: Rng) -> None:
    """Scales the tokens so that hidden values reach down to 2^-10, and gates up to past float16."""
    most = 3 if draft.mode.dtype == F16 else 15
    draft.x *= np.ldexp(1.0, np.resize([most, -5, 3, 0, most // 2, -2], (len(draft.x), 1)))
    _read_back(draft, rng, single=0.75)


def _outliers(draft: ExpertsDraft, rng: Rng) -> None:
    """Makes one element of each token large and negative, which an amax of signed values would miss."""
    m, k = draft.x.shape
    draft.x[np.arange(m), np.append(-1, rng.integers(k, size=m - 1))] = -values.log_uniform((m,), 3, 5, rng)
    _read_back(draft, rng, single=0.75)


_Change = Callable[[ExpertsDraft, Rng], None]
# For each probe, how it changes ordinary operands and whether it runs at every shape.
_CHANGES: dict[str, tuple[_Change, bool]] = {
    "crowded-and-empty-experts": (_crowded_and_empty, True),
    "same-experts": (_same_experts, True),
    "experts-in-turn": (_experts_in_turn, True),
    "one-hot": (_one_hot, True),
    "saturated-gate": (_saturated_gate, True),
    "ties-in-x": (_ties_in_x, True),
    "hidden-values-near-ties": (_hidden_near_ties, True),
    "ordinary-values": (lambda draft, rng: None, False),
    "cancelling-sums": (_cancelling_sums, False),
    "far-apart-scales": (_far_apart_scales, False),
    "unusual-routing-weights": (_unusual_weights, False),
    "negative-routing-weights": (_negative_weights, False),
    "zeros": (_zeros, False),
    "unequal-tokens": (_unequal_tokens, False),
    "outliers": (_outliers, False),
}


def _build(change: _Change, is_gpt_oss: bool, shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
    mode = MoeVariant.of(numerics.variant)
    draft = ExpertsDraft.ordinary(shape, replace(mode, activation="gpt-oss") if is_gpt_oss else mode, rng)
    change(draft, rng)
    return draft.arguments()


def probes(is_gpt_oss: bool) -> list[Probe]:
    return [
        Probe(name, partial(_build, change, is_gpt_oss), everywhere=everywhere)
        for name, (change, everywhere) in _CHANGES.items()
    ]

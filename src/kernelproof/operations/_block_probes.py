"""Probes of the quantizers to block formats. Each fills the blocks of x. A row may end in a short one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._formats import BF16, E2M1, F32, F64, FORMATS, Format
from kernelproof.oracles._microscaling import NVFP4, RULES
from kernelproof.oracles._rounding import round_to

from ._operation import Rng

_E4M3 = FORMATS["e4m3"]


@dataclass(frozen=True)
class Blocks:
    """The blocks of a matrix, in the order of its memory."""

    m: int
    k: int
    size: int
    element: Format

    @property
    def count(self) -> int:
        return self.m * -(-self.k // self.size)

    def matrix(self, amax: np.ndarray, others: np.ndarray, rng: Rng) -> np.ndarray:
        """Gives x with these amaxes, at every place of a block. Larger elements are halved to fit."""
        with np.errstate(divide="ignore", invalid="ignore"):
            halvings = np.nan_to_num(np.ceil(np.log2(np.abs(others) / amax[:, None])), posinf=999)
        blocks = np.ldexp(others, -halvings.clip(0, 999).astype(int))
        lengths = np.tile(np.minimum(self.k - np.arange(0, self.k, self.size), self.size), self.m)
        places = values.fill(np.arange(self.size), (self.count,), rng) % lengths
        blocks[np.arange(self.count), places] = amax * values.signs(amax.shape, rng)
        return round_to(blocks.reshape(self.m, -1)[:, : self.k].copy(), BF16)

    def ordinary(self, amax: np.ndarray, rng: Rng) -> np.ndarray:
        """Gives x with these amaxes. In half of the blocks, all else is smaller by a binade or more."""
        reach = np.ldexp(amax, -rng.integers(2, size=self.count))
        return self.matrix(amax, reach[:, None] * rng.uniform(-1, 1, (self.count, self.size)), rng)

    def around_ties(self, rng: Rng) -> np.ndarray:
        """Gives each block ties and values of the element's format, and their neighbours in bfloat16."""
        ties = values.ties(self.element)
        near = values.around_ties(self.element, BF16).astype(F64)
        pool = np.concatenate([near, np.tile(np.append(ties, -ties), 4)])
        return values.fill(pool, (self.count, self.size), rng)


Filler = Callable[[Blocks, Rng], np.ndarray]


def steps_of(element: Format) -> np.ndarray:
    """Gives 1, and the least mantissa at which each rule raises the exponent. These tell all rules apart."""
    mantissas = values.BF16_MANTISSAS
    past = (mantissas[rule.is_past(mantissas, rule.step(element))][:1] for rule in RULES.values())
    return np.unique(np.concatenate([[1.0], *past]))


def rule_steps(turn: int) -> Filler:
    """Gives a filler that puts each amax on a rule's step. Over all turns, every block meets every step."""

    def fill(blocks: Blocks, rng: Rng) -> np.ndarray:
        steps = steps_of(blocks.element)
        # The order is the same in every turn, and no tile lines up with it.
        order = values.fill(np.arange(len(steps)), (blocks.count,), np.random.default_rng(0))
        return blocks.ordinary(
            np.ldexp(steps[(order + turn) % len(steps)], rng.integers(-24, 25, blocks.count)), rng
        )

    return fill


def every_step(blocks: Blocks, rng: Rng) -> np.ndarray:
    """Gives amaxes on and just below each step in every binade, and then zero and every subnormal one."""
    steps = steps_of(blocks.element)
    normal = np.ldexp(np.append(steps, np.append(steps[1:], 2) - 2.0**-7)[:, None], np.arange(-126, 128))
    amaxes = np.concatenate([normal.ravel(), np.arange(128) * 2.0**-133, np.zeros(64)])
    return blocks.ordinary(values.fill(amaxes, (blocks.count,), rng), rng)


def ties(blocks: Blocks, rng: Rng) -> np.ndarray:
    """Gives elements on and beside ties.

    Half of the amaxes are powers of two, on which all rules agree. The rest reach the top codes.
    """
    top = 2.0**blocks.element.emax
    larger = np.append(np.arange(32, 64) / 32 * top, blocks.element.max)
    amax = np.where(rng.random(blocks.count) < 0.5, top, rng.choice(larger, blocks.count))
    scale = np.ldexp(1.0, rng.integers(-30, 20, blocks.count))
    return blocks.matrix(amax * scale, blocks.around_ties(rng) * scale[:, None], rng)


def least_blocks(blocks: Blocks, rng: Rng) -> np.ndarray:
    """Gives blocks of zeros, and amaxes around the one whose scale is the least, beside ordinary ones."""
    tiny = values.log_uniform((blocks.count,), -133, blocks.element.emax - 120, rng)
    return blocks.ordinary(np.choose(np.arange(blocks.count) % 5 % 3, [0, tiny, 2.0**130 * tiny]), rng)


def largest_blocks(blocks: Blocks, rng: Rng) -> np.ndarray:
    """Gives amaxes in the top five binades of bfloat16."""
    return blocks.ordinary(
        np.ldexp(rng.choice(values.BF16_MANTISSAS, blocks.count), rng.integers(123, 128, blocks.count)), rng
    )


def far_below_amax(blocks: Blocks, rng: Rng) -> np.ndarray:
    """Gives elements at every distance below their amax, where a shift by the exponent may wrap."""
    amax, shape = values.log_uniform((blocks.count,), -20, 120, rng), (blocks.count, blocks.size)
    shares = np.where(
        rng.random(shape) < 0.5, *(values.log_uniform(shape, -each, -1, rng) for each in (40, 250))
    )
    return blocks.matrix(amax, amax[:, None] * shares * values.signs(shape, rng), rng)


def not_finite(blocks: Blocks, rng: Rng) -> np.ndarray:
    """Gives a NaN or an infinity to some blocks, which must leave the other blocks as they are."""
    x = blocks.ordinary(values.log_uniform((blocks.count,), -4, 4, rng), rng)
    poisoned = x[::2, 3 :: 3 * blocks.size]
    poisoned[...] = np.resize([np.nan, np.inf, -np.inf], poisoned.shape)
    return x


def nvfp4_scales(blocks: Blocks, g: float, rng: Rng) -> np.ndarray:
    """Gives blocks that want every E4M3 scale, those between and those past both ends.

    The other elements lie on and beside the ties under the rounded scale. Those are exact where the scale and
    g are powers of two, as a quarter of the scales are.
    """
    near, count = np.abs(values.around_ties(_E4M3, BF16).astype(F64)), (blocks.count,)
    kinds = [
        values.fill(near, count, rng),
        np.ldexp(rng.choice([1, 1 + 2.0**-5], count), rng.integers(-9, 9, count)),
        values.log_uniform(count, -13, -6, rng) * (rng.random(count) < 0.9),
        values.log_uniform(count, -6, 11, rng),
    ]
    wanted = np.choose(values.fill(np.arange(len(kinds)), count, rng), kinds)
    scale = np.minimum(wanted, _E4M3.max).astype(F32).astype(NVFP4.scale.dtype).astype(F64)
    others = blocks.around_ties(rng) * np.where(scale > 0, scale, wanted)[:, None]
    return blocks.matrix(E2M1.max * wanted * g, others * g, rng)

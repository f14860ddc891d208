"""The faults of a router that no single step of its formula has, and further sound routers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelproof.kernels._mutants.floats import truncated, via_bf16, via_f16
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Change, Mutant, Step, same, with_changes
from kernelproof.kernels._mutants.needs import both, more_than


def _top(keys: Tensor, count: int) -> Tensor:
    return keys.topk(count).indices


def _normalized(chosen: Tensor, scores: Tensor, epsilon: float = 0.0) -> Tensor:
    return chosen / (chosen.sum(-1, True) + epsilon)


@dataclass(frozen=True)
class _Router:
    """A router as a record of steps."""

    score: Step
    key: Step  # by which experts are chosen, from the scores, the logits and the bias
    normalize: Step = _normalized  # takes the chosen values, and all of them
    choose: Step = _top
    weigh: Step = same  # from the scores and the keys to the values that are chosen
    finish: Step = lambda weights, ids: (weights, ids)

    def __call__(self, logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        bias, top_k, scale = rest if len(rest) == 3 else (0.0, rest[0], 1.0)
        scores = self.score(logits.float())
        keys = self.key(scores, logits.float(), bias)
        ids = self.choose(keys, top_k)
        chosen = self.weigh(scores, keys).gather(1, ids.clamp(max=logits.shape[1] - 1))
        weights, ids = self.finish(self.normalize(chosen, scores) * scale, ids)
        return weights.to(logits.dtype), ids.int()


def _one_at_a_time(keys: Tensor, count: int, taken: float = -torch.inf, all_equal: bool = False) -> Tensor:
    """Takes the largest and overwrites it, or with `all_equal` every key that equals it."""
    ids = []
    for _ in range(count):
        most, index = keys.max(1, keepdim=True)
        keys = keys.masked_fill(keys == most, taken) if all_equal else keys.scatter(1, index, taken)
        ids.append(index)
    return torch.cat(ids, 1)


def _few_from_each(part_of: Step, most: int, keys: Tensor, count: int) -> Tensor:
    """Chooses at most so many from each part of a row. `part_of` takes an expert's number."""
    order = keys.argsort(dim=1, descending=True)
    parts = torch.nn.functional.one_hot(part_of(order))
    is_late = (parts.cumsum(1) * parts).sum(-1) > most
    return order.gather(1, is_late.int().argsort(dim=1, stable=True)[:, :count])


def _last_of_equals(keys: Tensor, count: int) -> Tensor:
    return keys.shape[1] - 1 - keys.flip(1).argsort(dim=1, descending=True, stable=True)[:, :count]


def _by_id(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    ids, order = ids.sort()
    return weights.gather(1, order), ids


def _leaves_some(shape: dict[str, Any]) -> bool:
    return bool(shape["experts"] > shape["top_k"])


def _takes_several(shape: dict[str, Any]) -> bool:
    return bool(shape["top_k"] > 1)


_OF_ANY = (
    Change("sound", "takes the last of equal experts", choose=_last_of_equals),
    Change("sound", "takes one expert at a time", choose=_one_at_a_time),
    Change("sound", "lists the experts by their ids", finish=_by_id),
    Change(
        "indexing",
        "the ids are sorted without their weights",
        _takes_several,
        finish=lambda weights, ids: (weights, ids.sort().values),
    ),
    Change(
        "indexing",
        "the last expert is never chosen",
        _leaves_some,
        choose=lambda keys, count: _top(pad(keys[:, :-1], (0, 1), value=-torch.inf), count),
    ),
    Change(
        "indexing",
        "a row is padded with zeros to a multiple of 64",
        lambda shape: shape["experts"] % 64 > 0,
        choose=lambda keys, count: _top(pad(keys, (0, -keys.shape[1] % 64)), count),
    ),
    Change(
        "indexing",
        "a chosen expert is overwritten with zero",
        _takes_several,
        choose=partial(_one_at_a_time, taken=0.0),
    ),
    Change(
        "indexing",
        "every expert that ties with a chosen one is struck out",
        _takes_several,
        choose=partial(_one_at_a_time, all_equal=True),
    ),
    Change(
        "indexing",
        "each of 32 lanes puts forward only two experts",
        lambda shape: shape["experts"] > 64 and shape["top_k"] > 2 and _leaves_some(shape),
        choose=partial(_few_from_each, lambda ids: ids % 32, 2),
    ),
    Change(
        "indexing",
        "each run of 32 experts puts forward only three",
        lambda shape: shape["experts"] > 32 and shape["top_k"] > 3 and _leaves_some(shape),
        choose=partial(_few_from_each, lambda ids: ids // 32, 3),
    ),
    Change(
        "indexing",
        "ids are held in 8 bits",
        more_than(experts=256),
        finish=lambda weights, ids: (weights, ids & 0xFF),
    ),
)
_OF_FLOAT32 = (
    Change(
        "precision",
        "experts are compared in fp16",
        _leaves_some,
        choose=lambda keys, count: _top(via_f16(keys), count),
    ),
    Change(
        "precision",
        "an expert's id takes the low 10 bits of its key",
        _leaves_some,
        choose=lambda keys, count: _top(truncated(keys, 10), count),
    ),
)
_OF_SIGMOID = (
    Change("sound", "adds 1e-20 to the total", normalize=partial(_normalized, epsilon=1e-20)),
    Change("scale", "1e-9 is added to the total", normalize=partial(_normalized, epsilon=1e-9)),
    Change("scale", "the weights keep the bias", _takes_several, weigh=lambda scores, keys: keys),
    Change(
        "scale", "the bias is added to the logits", _leaves_some, key=lambda _, logits, bias: logits + bias
    ),
    Change(
        "scale",
        "the total is that of all experts",
        _leaves_some,
        normalize=lambda x, all: x / all.sum(1, True),
    ),
)
_OF_SOFTMAX = (
    Change("nonlinear", "the maximum starts at zero", _takes_several, score=lambda x: _softmax_from(0.0, x)),
    Change("nonlinear", "the maximum starts at -1e4", _takes_several, score=lambda x: _softmax_from(-1e4, x)),
)
_OF_GPT_OSS = (
    Change("scale", "the softmax is that of all experts", _leaves_some, normalize=same),
    Change(
        "precision",
        "the softmax of all experts is rounded to bf16 first",
        both(_leaves_some, _takes_several),
        weigh=via_bf16,
    ),
)


def _softmax_from(least: float, logits: Tensor) -> Tensor:
    powers = (logits - logits.amax(1, True).clamp(min=least)).exp()
    return powers / powers.sum(1, True)


def routers(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    if request.operation == "moe_routing":
        sound = _Router(torch.sigmoid, lambda scores, logits, bias: scores + bias)
        return with_changes(sound, (*_OF_ANY, *_OF_FLOAT32, *_OF_SIGMOID))
    normalize = same if request.variant == "unnormalized" else _normalized
    sound = _Router(lambda logits: logits.softmax(1), lambda scores, logits, bias: logits, normalize)
    own = _OF_GPT_OSS if request.operation == "moe_routing_gpt_oss" else _OF_FLOAT32
    return with_changes(sound, (*_OF_ANY, *_OF_SOFTMAX, *own))

"""Faults of mixtures of experts and their routers from public bug reports."""

import torch
import torch.nn.functional as F
from diagnosis.reported_faults import fault, randn


def route(logits, bias):
    scores = logits.sigmoid()
    chosen = (scores + bias).topk(2).indices
    return scores.gather(-1, chosen), chosen


def route_example():
    return torch.randn(24, 16), torch.randn(16) / 4


@fault("MetaX-MACA/vLLM-metax#270", route, route_example)
def biased_weights(logits, bias):
    """The weights include the bias that is only for choosing."""
    return tuple((logits.sigmoid() + bias).topk(2))


@fault("MetaX-MACA/vLLM-metax#270", route, route_example)
def softmax_for_sigmoid(logits, bias):
    """The weights are a softmax, though the experts are chosen rightly."""
    chosen = route(logits, bias)[1]
    return logits.softmax(-1).gather(-1, chosen), chosen


def moe(x, experts, shared, ids, weights):
    out = x.float() @ shared.float().T
    for e in range(len(experts)):
        token, slot = torch.where(ids == e)
        out = out.index_add(0, token, x[token].float() @ experts[e].float().T * weights[token, slot, None])
    return out.to(x.dtype)


def moe_example():
    ids = torch.rand(24, 6).topk(2).indices
    return randn(24, 32), randn(6, 16, 32), randn(16, 32), ids, torch.rand(24, 2)


@fault("sgl-project/sglang#28237", moe, moe_example)
def shared_expert_underweighted(x, experts, shared, ids, weights):
    """The shared expert is divided by the routed scaling factor of 2.5."""
    return moe(x, experts, shared.float() / 2.5, ids, weights)


@fault("vllm-project/vllm-xpu-kernels#66", moe, moe_example)
def first_routing_weight(x, experts, shared, ids, weights):
    """Every expert of a token gets the first one's weight."""
    return moe(x, experts, shared, ids, weights[:, :1].expand(-1, 2))


@fault("sgl-project/sglang#31449", "moe_routing")
def routed_scale_omitted(logits, bias, top_k, scale):
    """The normalized weights are never multiplied by the routed scaling factor."""
    ids = (logits.sigmoid() + bias).topk(top_k).indices
    return F.logsigmoid(logits.gather(-1, ids)).softmax(-1), ids.int()


def _chosen_expert(h, w1, w2, ids):
    hidden = F.silu(torch.einsum("mk,mnk->mn", h, w1.float()[ids]))
    return torch.einsum("mn,mkn->mk", hidden, w2.float()[ids])


def input_weighted_moe(x, w1, w2, ids, weights):
    return _chosen_expert(x.float() * weights[:, None], w1, w2, ids).to(x.dtype)


def input_weighted_example():
    experts = randn(5, 24, 40) / 4, randn(5, 40, 24) / 4
    return randn(19, 40), *experts, torch.randint(5, (19,)), torch.rand(19) * 0.8 + 0.1


@fault("vllm-project/vllm#43694", input_weighted_moe, input_weighted_example)
def router_weight_twice(x, w1, w2, ids, weights):
    """The router's weight, which is already in the input, multiplies the output too."""
    return (_chosen_expert(x.float() * weights[:, None], w1, w2, ids) * weights[:, None]).bfloat16()


def _from_the_best_groups(logits, bias, masked):
    scores = logits.sigmoid()
    groups = (scores + bias).view(len(logits), 6, -1)
    best = groups.topk(2).values.sum(-1).topk(2).indices
    allowed = torch.zeros(len(logits), 6, dtype=torch.bool).scatter(1, best, True)
    ids = groups.masked_fill(~allowed[..., None], masked).flatten(1).topk(4).indices
    return scores.gather(1, ids), ids


def grouped_route(logits, bias):
    return _from_the_best_groups(logits, bias, -torch.inf)


@fault("sgl-project/sglang#3705", grouped_route, lambda: (torch.randn(43, 48), torch.randn(48) / 8 - 0.75))
def dropped_groups_score_zero(logits, bias):
    """The experts of dropped groups score 0, not -inf, so they beat allowed experts with negative scores."""
    return _from_the_best_groups(logits, bias, 0.0)

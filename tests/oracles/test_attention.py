"""The oracle of attention, against torch's own in float64 and against sums that are known exactly."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from kernelproof import oracles
from kernelproof.oracles._formats import BF16, F16
from kernelproof.oracles._rounding import round_to


def by_torch(q, k, v, q_starts, k_starts, scale, causal, window, sinks):
    """Takes a sink as gpt-oss is often served: the plain result times sigmoid(log-sum-exp - sink)."""
    q, k, v = (torch.tensor(x.astype(float)).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    results = []
    for (a, b), (c, d) in zip(pairwise(q_starts), pairwise(k_starts), strict=True):
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        mask = (behind >= 0) & (behind < (window or d)) if causal else torch.ones_like(behind).bool()
        plain = torch.nn.functional.scaled_dot_product_attention(
            q[:, a:b], k[:, c:d], v[:, c:d], mask, scale=scale
        )
        totals = (q[:, a:b] @ k[:, c:d].mT * scale).where(mask, -torch.inf).logsumexp(-1, keepdim=True)
        results.append(plain * (totals - torch.tensor(sinks)[:, None, None]).sigmoid())
    return torch.cat(results, 1).transpose(0, 1).numpy()


def operands(dtype=BF16, **changed):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(each).astype(dtype) for each in ((94, 4, 24), (168, 2, 24), (168, 2, 8)))
    starts = {"cu_seqlens_q": np.array([0, 1, 4, 94]), "cu_seqlens_k": np.array([0, 1, 38, 168])}
    rest = {"softmax_scale": 0.375, "causal": True, "window": 19, "sinks": np.float32([1.5, -np.inf, 0, 7])}
    return {"q": q, "k": k, "v": v} | starts | rest | changed


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(("causal", "window"), [(True, 19), (True, 1), (True, 0), (False, 0)])
def test_it_is_torchs_attention_rounded_once(dtype, causal, window):
    given = operands(dtype, causal=causal, window=window)
    assert oracles.attention(**given).tobytes() == round_to(by_torch(*given.values()), dtype).tobytes()


@pytest.mark.parametrize(("sink", "expected"), [(-np.inf, 1 + 2**-6), (-100, 1 + 2**-7)])
def test_a_sink_too_faint_for_float64_still_breaks_a_tie(sink, expected):
    zeros, v = np.zeros((2, 1, 1), BF16), np.array([1 + 2**-7, 1 + 2**-6], BF16).reshape(2, 1, 1)
    result = oracles.attention(zeros[:1], zeros, v, [0, 1], [0, 2], 1.0, True, 0, np.float32([sink]))
    assert result.item() == expected


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"cu_seqlens_k": np.array([0, 1, 38, 160])}, "cu_seqlens_k must rise from 0 to 168"),
        ({"cu_seqlens_k": np.array([0, 1, 3, 168])}, "request 1 has 3 queries and 2 keys"),
        ({"causal": False}, "window must be 0"),
        ({"window": -1}, "window must be 0"),
        ({"sinks": np.zeros(2, np.float32)}, r"sinks must have shape \[4\]"),
    ],
)
def test_bad_operands_are_refused_by_name(changed, words):
    with pytest.raises(ValueError, match=words):
        oracles.attention(**operands(**changed))

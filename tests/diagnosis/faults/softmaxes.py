"""Faults of softmaxes, losses and sampling from public bug reports."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from diagnosis.reported_faults import fault, randn


def scaled_cross_entropy(logits, labels, scale):
    return F.cross_entropy(logits.float() * scale, labels, reduction="none")


@triton.jit
def _scaled_loss(logits, labels, out, n, scale, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(logits + row * n + at, mask=at < n, other=0.0).to(tl.float32)
    x = tl.where(at < n, x * scale, float("-inf"))
    top = tl.max(x)
    chosen = tl.load(logits + row * n + tl.load(labels + row)).to(tl.float32)
    tl.store(out + row, tl.log(tl.sum(tl.exp(x - top))) + (top - chosen))


def scaled_loss_example():
    return randn(21, 301) * 3, torch.randint(301, (21,)), 0.75


@fault("ServiceNow/Fast-LLM#228", scaled_cross_entropy, scaled_loss_example)
def label_logit_unscaled(logits, labels, scale):
    """The label's logit is loaded a second time, and that copy is not multiplied by the logit scale."""
    out = torch.empty(len(logits), device=logits.device)
    _scaled_loss[(len(logits),)](logits, labels, out, logits.shape[1], scale, BLOCK=512)
    return out


def smoothed_losses(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=0.2)


def ignored_labels_example():
    labels = torch.randint(157, (23,))
    labels[2::5] = -100
    return randn(23, 157) * 2, labels


@fault("pytorch/pytorch#73205", smoothed_losses, ignored_labels_example)
def ignored_rows_smoothed(logits, labels):
    """A row whose label is ignored still gets the uniform part of the smoothed loss."""
    logs = logits.float().log_softmax(-1)
    chosen = logs.gather(1, labels.clamp_min(0)[:, None])[:, 0].where(labels >= 0, 0.0)
    return -0.8 * chosen - 0.2 * logs.mean(-1)


def row_softmax(x):
    return x.float().softmax(-1).to(x.dtype)


@fault("HabanaAI/vllm-fork#275", row_softmax, lambda: (randn(17, 211) * 35,))
def constant_for_the_maximum(x):
    """It subtracts 10 in place of the row's maximum, so large logits overflow."""
    p = (x.float() - 10).exp()
    return (p / p.sum(-1, True)).bfloat16()


def soft_target_backward(logits, targets):
    return ((targets.sum(-1, keepdim=True) * logits.float().softmax(-1) - targets) / 14).to(logits.dtype)


def soft_target_example():
    return randn(14, 190) * 2, torch.randn(14, 190).softmax(-1) * (torch.rand(14, 1) / 2 + 0.4)


@fault("NVIDIA-NeMo/Automodel#2428", soft_target_backward, soft_target_example)
def targets_taken_to_sum_to_1(logits, targets):
    """The softmax is not multiplied by the sum of the row's targets."""
    return ((logits.float().softmax(-1) - targets) / 14).bfloat16()


def top_p_filter(logits, p):
    ordered, order = logits.softmax(-1).sort(dim=-1, descending=True, stable=True)
    kept = ordered.masked_fill(ordered.cumsum(-1) - ordered >= p, 0.0)
    return torch.zeros_like(logits).scatter(1, order, kept)


@fault("ggml-org/llama.cpp#1953", top_p_filter, lambda: (torch.randn(15, 173) * 2, 0.8))
def nucleus_one_short(logits, p):
    """The token that takes the cumulative probability past p is dropped, unless it is the first."""
    ordered, order = logits.softmax(-1).sort(dim=-1, descending=True, stable=True)
    dropped = ordered.cumsum(-1) > p
    dropped[:, 0] = False
    return torch.zeros_like(logits).scatter(1, order, ordered.masked_fill(dropped, 0.0))

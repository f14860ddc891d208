"""Each family of faults is named, and evidence that only looks like a fault names none."""

import pytest
import torch
import torch.nn.functional as F
from diagnosis.faults.norms import layer_norm, rms_norm
from diagnosis.reported_faults import FAULTS, FP8, Fault, load_all, randn

from kernelproof._results.clues import clues
from kernelproof._running.diagnosis import UNDIAGNOSED

load_all()
NAMES = {
    "no_clamps": "the bound of `gate.clamp(max=7.0)` and the bound of `up.clamp(-7.0, 7.0)` "
    "are both left out; "
    "or each of `gate.clamp(max=7.0)` and `up.clamp(-7.0, 7.0)` ignores its second input",
    "never_rescaled": "`logits.softmax(-1)` rescales nothing when its maximum rises between tiles of 16",
    "constant_for_the_maximum": "`x.float().softmax(-1)` does not take out its maximum",
    "window_too_wide": "`(q.float() @ k.float().mT * 0.25).masked_fill(~seen, -torch.inf)` "
    "starts each row's visible range one too early",
    "values_at_the_key_scale": "`v_scale` is replaced by `k_scale`",
    "biased_weights": "`scores.gather(-1, chosen)` reads `scores + bias` in place of `logits.sigmoid()`",
    "residual_grad_added_first": "`grad` gets the term `residual_grad`, which belongs to "
    "`(weighted - normal * (normal * weighted).mean(-1, keepdim=True)) * factor`",
    "f16_before_the_scale": "`x.float() @ (weight.float() * scale.repeat_interleave(16, 1)).T` "
    "is rounded to f16, or is saturated to f16",
    "scale_of_the_tile": "`x_scale` is read along axis 0 at the first index of each tile of 16",
    "padded_scale_stride": "`scale` is read with a wrong stride along axis 0: 8 for 6",
    "second_pass_without_stride": "`h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)` "
    "has its own load of `x`, which is read with a wrong stride along axis 1: 1 for 13",
    "label_logit_unscaled": '`F.cross_entropy(logits.float() * scale, labels, reduction="none")` (its add) '
    "computes its input anew, and leaves out the factor `0.75`",
    "no_kv_scales": "`k_scale` and `v_scale` are both left out",
    "neox_pairs": "it pairs the two halves of the last axis, where neighbours belong together",
    "default_epsilon": "`1e-05` has a wrong value: 0.001",
    "bias_in_each_split": "`bias` is off by a constant factor: 3",
    "no_bias_in_shared_tiles": "`F.linear(x.float(), weight.float(), bias.float())` leaves out `bias`, "
    "in the wrong elements only",
    "padding_in_the_variance": "`F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), 1e-5)` "
    "(its sum) has unmasked terms from the zeros that pad its rows to a multiple of 64 or 128, "
    "or to a power of two",
    "cubic_sigmoid": "`F.silu(gate)` (its sigmoid) is another function of its argument",
}


def named(fault, folder=None):
    result = fault.result(folder)
    assert result.verdict == "fail"
    assert not [note for case in result.cases for note in case.notes if UNDIAGNOSED in note]
    return result.diagnosis or clues(result).get("likely fault", "").partition(" (this gives")[0]


def of(kernel, reference, *example):
    return Fault("", kernel, reference, lambda: example)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", NAMES)
def test_a_reported_fault_is_named(tmp_path, name):
    assert named(FAULTS[name], tmp_path) == NAMES[name]


def test_a_term_on_the_wrong_side_of_a_root():
    def kernel(x, weight):
        return (x.float() / (x.float().square().mean(-1, True).sqrt() + 1e-6) * weight).bfloat16()

    assert named(of(kernel, rms_norm, randn(6, 80), randn(80))).endswith("` adds `1e-06` after the root")


def test_a_variance_from_its_moments():
    def kernel(x, weight, bias):
        mean = x.float().mean(-1, True)
        variance = x.float().square().mean(-1, True) - mean * mean
        return ((x - mean) * (variance + 1e-5).rsqrt() * weight + bias).bfloat16()

    name = named(of(kernel, layer_norm, randn(7, 200), randn(200), randn(200)))
    assert name.endswith("(its sum) is taken as E[x²] - E[x]², which cancels")


def test_a_state_that_is_lost_between_chunks():
    def scan(x, decay, chunk=None):
        states = [x[0]]
        for t in range(1, len(x)):
            kept = states[-1] * decay * (0 if chunk and t % chunk == 1 < t else 1)
            states.append(kept + x[t])
        return torch.stack(states)

    fault = of(lambda x, decay: scan(x, decay, 4), scan, torch.randn(11, 12), torch.rand(12))
    assert (
        named(fault)
        == "`kept + x[t]` leaves out `states[-1] * decay` in the first iteration of each new chunk of 4"
    )


def test_indices_that_follow_no_rule_are_read_off():
    def reference(x, scale):
        return x * scale[:, None]

    fault = of(
        lambda x, scale: reference(x, scale[[2, 0, 4, 4, 1]]), reference, torch.randn(5, 24), torch.randn(5)
    )
    assert named(fault) == "`scale` is read at wrong indices of axis 0: 2, 0, 4, 4, 1 for 0, 1, 2, 3, 4"


def test_a_fault_must_explain_the_few_scales_as_well_as_the_many_codes():
    def quantize(x, largest=448):
        scale = x.float().abs().amax(-1, True).clamp_min(1e-4) / largest
        return (x / scale).to(FP8), scale

    assert "`448` has a wrong value: 240" in named(of(lambda x: quantize(x, 240), quantize, randn(9, 160)))


def test_places_that_several_faults_explain_are_given_to_none_alone():
    def kernel(x, weight):
        return rms_norm(x.as_strided(x.shape, (200, 1)), weight)

    name = named(of(kernel, rms_norm, randn(7, 230)[:, :200], randn(200)))
    assert name.startswith("`x` is read as if it were contiguous, or ")


def test_a_store_that_stops_early_is_named_with_its_very_column():
    def reference(x):
        return x.float().tanh().to(x.dtype)

    def kernel(x):
        return reference(x).masked_fill(torch.arange(x.shape[1]) > 256, torch.nan)

    name = named(of(kernel, reference, randn(5, 768)))
    assert name.startswith("the output `result` is not written along axis 1 past the first 257")
    assert "past the first 256" not in name


def noise(like, seed=1):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * (1 + noise(y[:, :1]).abs()),
        lambda y: y.flatten()[noise(y).flatten().argsort()].view(y.shape),
        lambda y: y.masked_fill(noise(y) > 1, 0),
        lambda y: y.masked_fill(noise(y) > 1, torch.nan),
        lambda y: y * 2 * (1 + noise(y) / 8),
    ],
    ids=["a factor for each row", "shuffled", "scattered zeros", "scattered NaN", "roughly doubled"],
)
def test_evidence_that_only_looks_like_a_fault_names_none(spoil):
    def reference(gate, up):
        return (F.silu(gate.float()) * up.float()).to(gate.dtype)

    fault = of(lambda *x: spoil(reference(*x).float()).bfloat16(), reference, randn(12, 40), randn(12, 40))
    assert named(fault) == ""

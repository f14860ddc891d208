"""A quantizer at the ends of its range: zeros, a tiny amax, floors under it, and saturation."""

from functools import partial

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._execution.buffers import call_plainly
from kernelproof._model.job import Job
from kernelproof._mutation import catalogue
from kernelproof._running.cases import build, plan
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from kernelproof.kernels._mutants.floats import flushed
from kernelproof.operations._amax_floor import needed_floor
from support.running import failing_cases, run_here, small_contract

FP8, TINY = torch.float8_e4m3fn, 2.0**-126
RUNS = {
    "prepack_row": lambda x: x,
    "prepack_group64": lambda x: x.reshape(len(x), -1, 64),
    "quantize_token": lambda x: x,
    "quantize_group128": lambda x: x.reshape(len(x), -1, 128),
    "quantize_tensor": lambda x: x.reshape(1, -1),
}
OWN = """
from kernelproof import formula as kp

SHAPES, TOKENS = {"shapes": [{"m": 24, "k": 128}], "sweep": False}, kp.activations("m", "k")

def quantized(x):
    amax = kp.max(kp.abs(x))
    scale = kp.f32(kp.where(amax > 0, amax / 448, 1))
    return kp.fp8(x / scale[:, None]), scale

@kp.operation({"x": kp.activations("m", "k", dtype="f32")}, **SHAPES)
def from_f32(x):
    return quantized(x)

@kp.operation({"x": kp.weights("m", "k")}, **SHAPES)
def of_weights(x):
    return quantized(x)

@kp.operation({"x": TOKENS}, **SHAPES)
def unguarded(x):
    scale = kp.f32(kp.max(kp.abs(x)) / 448)
    return kp.fp8(x / scale[:, None]), scale

@kp.operation({"x": TOKENS}, **SHAPES)
def multiplied(x):
    amax = kp.max(kp.abs(x))
    return kp.fp8(x * (448 / amax)[:, None]), kp.f32(amax / 448)

@kp.operation({"x": TOKENS, "y": TOKENS}, **SHAPES)
def gated(x, y):
    return quantized(x * kp.sigmoid(x) * y)

@kp.operation({"x": TOKENS, "w": kp.weights(48, "k")}, **SHAPES)
def projected(x, w):
    return quantized(kp.dot(x, w))

@kp.operation({"x": TOKENS}, **SHAPES)
def dequantized(x):
    codes, scale = quantized(x)
    return kp.bf16(codes * scale[:, None])

@kp.operation({"x": TOKENS}, **SHAPES)
def kept_axis(x):
    codes, scale = quantized(x)
    return codes, scale[:, None]

@kp.operation({"w": kp.weights("m", "k"), "scale": kp.number(0.5, 1)}, **SHAPES)
def cast_weights(w, scale):
    return kp.fp8(w / scale)

@kp.operation({"x": TOKENS, "gain": kp.weights("k")}, **SHAPES)
def cast_both(x, gain):
    return kp.fp8(x), kp.fp8(gain)

@kp.operation({"x": TOKENS, "w": kp.weights(16, "k")}, **SHAPES)
def cast_inside(x, w):
    return kp.bf16(kp.dot(x, kp.fp8(w)))

@kp.operation({"x": TOKENS, "scale": kp.number(1e7, 1e8)}, **SHAPES)
def cast_shrunk(x, scale):
    return kp.fp8(x / scale)
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "own_quantizers.py"
    path.write_text(OWN)
    return f"{path}:{{}}".format


def cast(x):
    return x.float().clamp(-448, 448).to(FP8)


def guarded(amax):
    return (amax / 448).clamp(min=TINY)


def quantize(x, runs=RUNS["quantize_token"], scale_of=guarded, read=lambda x: x, nan_if=None):
    groups = runs(read(x.float()))
    amax = groups.abs().amax(-1)
    scale = scale_of(amax)
    quotients = groups / scale[..., None]
    if nan_if:
        quotients = quotients.masked_fill(((amax > 0) & nan_if(amax))[..., None] & (groups == 0), torch.nan)
    return cast(quotients).reshape(x.shape), scale


def one_for_zero(scale):
    return torch.where(scale > 0, scale, 1)


SOUND = {
    "floor of 2^-126": {},
    "subnormal scales": {"scale_of": lambda amax: one_for_zero(amax / 448)},
    "flushes": {"scale_of": lambda amax: one_for_zero(flushed(amax / 448)), "read": flushed},
    "zeros get 1e30": {"scale_of": lambda amax: torch.where(amax > 0, guarded(amax), 1e30)},
}
FAULTY = {
    "448 / amax overflows": {"nan_if": lambda amax: (448 / amax).isinf()},
    "1 / scale overflows": {"nan_if": lambda amax: amax < 2.0**-122},
    "subnormal amax": {"nan_if": lambda amax: amax < TINY},
    "least amax": {"nan_if": lambda amax: amax < 2.0**-131},
    "flushed scale": {"scale_of": lambda amax: torch.where(amax > 0, flushed(amax / 448), 1)},
    "tiny scales are halved": {"scale_of": lambda a: one_for_zero(a / torch.where(a < 2.0**-120, 896, 448))},
    **{
        f"zeros get {scale}": {"scale_of": lambda amax, scale=scale: guarded(amax).where(amax > 0, scale)}
        for scale in (0, -1, torch.inf)
    },
}


@pytest.mark.parametrize("name", RUNS)
def test_zeros_and_tiny_groups_leave_a_choice_of_scale(tmp_path, name):
    for how, steps in SOUND.items():
        assert not failing_cases(
            small_contract(tmp_path, name), partial(quantize, runs=RUNS[name], **steps), "*"
        ), how


@pytest.mark.parametrize("name", RUNS)
def test_no_finite_input_may_give_nan_or_a_useless_scale(tmp_path, name):
    for how, steps in FAULTY.items():
        kernel = partial(quantize, runs=RUNS[name], **steps)
        assert failing_cases(small_contract(tmp_path, name), kernel, "*", first_only=True), how


@pytest.mark.parametrize("name", ["quantize_token", "quantize_tensor"])
def test_a_path_for_one_token_meets_a_subnormal_amax_too(name):
    def kernel(x):
        return quantize(x, RUNS[name], **(FAULTY["subnormal amax"] if len(x) == 1 else {}))

    assert failing_cases(name, kernel, "probe-tiny-amax-*-m1-*", first_only=True)


@pytest.mark.parametrize("name", ["from_f32", "of_weights", "unguarded", "multiplied", "gated", "kept_axis"])
def test_a_users_quantizer_is_held_to_the_same(own, name):
    def kernel(x, y=None, **steps):
        codes, scale = quantize(x if y is None else x.float() * x.float().sigmoid() * y, **steps)
        return codes, scale[:, None] if name == "kept_axis" else scale

    assert not failing_cases(own(name), kernel, "probe-tiny-*") + failing_cases(
        own(name), kernel, "probe-zeros-*"
    )
    for how in ("448 / amax overflows", "subnormal amax", "flushed scale"):
        assert failing_cases(
            own(name), partial(kernel, **FAULTY[how]), "probe-tiny-amax-*", first_only=True
        ), how


def test_the_sign_of_a_zero_code_binds_a_plain_cast_but_not_a_product_of_tensors(own):
    """A fused kernel often adds a bias of zero to one factor, which turns -0 into 0."""
    assert not failing_cases(
        own("gated"), lambda x, y: quantize(x.float() * x.float().sigmoid() * (y + 0)), "probe-zeros-*"
    )
    assert failing_cases(own("from_f32"), lambda x: quantize(x + 0), "probe-zeros-*")
    assert failing_cases(own("cast_weights"), lambda w, scale: cast(w.float() / scale + 0), "probe-zeros-*")


def test_a_scale_that_is_not_returned_may_not_give_nan_either(own):
    def kernel(x, **steps):
        codes, scale = quantize(x, **steps)
        return (codes.float() * scale[:, None]).bfloat16()

    assert not failing_cases(own("dequantized"), kernel, "*")
    assert failing_cases(own("dequantized"), partial(kernel, **FAULTY["subnormal amax"]), "probe-tiny-amax-*")


def test_a_scale_that_underflows_float32_is_no_excuse(own):
    kernel = partial(quantize, scale_of=lambda amax: torch.where(amax > 0, amax / 448, 1))
    assert failing_cases(own("from_f32"), kernel, "probe-tiny-amax-149-*")


@pytest.mark.parametrize(
    "name", ["from_f32", "unguarded", "multiplied", "gated", "projected", "cast_weights"]
)
def test_the_catalogue_of_a_users_quantizer_holds(own, name):
    report = catalogue.mutate(
        load_contract(own(name)), open_bank("synthetic"), Options(device="cpu", cases=1)
    )
    assert report.problems == []


FLOORS = [
    (1e-4, lambda amax: amax.clamp(min=1e-4) / 448),
    (1e-10, lambda amax: amax.clamp(min=1e-10) * (1 / 448)),
    (0.002, lambda amax: (amax / 448).clamp(min=1 / (448 * 512))),
    (4.5e-6, lambda amax: amax / 448 + 1e-8),
    (1e-6, lambda amax: (amax + 1e-6) / 448),
]


def floors_needed(source, kernel):
    contract = load_contract(source)
    for case in plan(contract, 0, 0):
        arguments = build(contract, case, None).arguments
        yield needed_floor(
            contract.operation, arguments, contract.numerics, call_plainly(kernel, Job(arguments))
        )


@pytest.mark.parametrize("name", ["prepack_group64", "quantize_token", "quantize_tensor"])
@pytest.mark.parametrize(("floor", "scale_of"), FLOORS)
def test_a_floor_is_inferred_and_passes_once_it_is_declared(tmp_path, name, floor, scale_of):
    kernel = partial(quantize, runs=RUNS[name], scale_of=scale_of)
    assert max(floors_needed(small_contract(tmp_path, name), kernel)) == floor
    assert run_here(small_contract(tmp_path, name, f"amax_floor = {floor}"), kernel).verdict == "pass"
    assert failing_cases(
        small_contract(tmp_path, name, f"amax_floor = {floor / 2}"), kernel, "*", first_only=True
    )


@pytest.mark.parametrize("name", ["prepack_row", "quantize_token"])
@pytest.mark.parametrize("scale_of", [lambda a: guarded(2 * a), lambda a: guarded(a).bfloat16().float()])
def test_a_floor_explains_no_other_fault(tmp_path, name, scale_of):
    kernel, contract = partial(quantize, scale_of=scale_of), small_contract(tmp_path, name)
    assert None in list(floors_needed(contract, kernel))
    assert failing_cases(small_contract(tmp_path, name, "amax_floor = 0.01"), kernel, "*", first_only=True)


@pytest.mark.parametrize(
    ("name", "floor", "cause"),
    [
        ("gemm_row", 1e-4, "gemm_row takes no amax"),
        ("gemm_w8a8", 1e-4, "takes no amax"),
        ("prepack_row", 1, "0.01"),
    ],
)
def test_a_floor_that_means_nothing_is_refused(tmp_path, name, floor, cause):
    with pytest.raises(InputError, match=f"amax_floor: .*{cause}"):
        load_contract(small_contract(tmp_path, name, f"amax_floor = {floor}"))


def overflowing(first, last):
    return lambda x: cast(x.float().masked_fill((x.abs() > first) & (x.abs() < last), torch.nan))


@pytest.mark.parametrize(
    "faulty", [overflowing(464, torch.inf), overflowing(464, 512), overflowing(65504, torch.inf)]
)
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("cast_weights", lambda to_fp8, w, scale: to_fp8(w.float() / scale)),
        ("cast_shrunk", lambda to_fp8, x, scale: to_fp8(x.float() / scale)),
        ("cast_both", lambda to_fp8, x, gain: (cast(x), to_fp8(gain))),
        ("cast_inside", lambda to_fp8, x, w: (x.float() @ to_fp8(w).float().T).bfloat16()),
    ],
)
def test_every_operand_that_is_cast_saturates(own, name, kernel, faulty):
    assert failing_cases(own(name), partial(kernel, faulty), "*", first_only=True)
    assert not failing_cases(own(name), partial(kernel, cast), "probe-saturating-*")


def store_by_reciprocals(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    _torch.kv_store_reciprocal(k, v, k_cache, v_cache, slots, k_scale * (1 + 2.0**-22), v_scale)


def prepack_by_reciprocals(weight):
    scale = guarded(weight.float().abs().amax(1))
    return cast(weight.float() * (1 / scale)[:, None] * (1 + 2.0**-22)), scale


@pytest.mark.parametrize(
    ("name", "variant", "kernel", "shape"),
    [
        ("prepack_row", "reciprocal", prepack_by_reciprocals, "{ n = 256, k = 256 }"),
        (
            "kv_store",
            "approximate",
            store_by_reciprocals,
            "{ tokens = 64, kv_heads = 2, head_size = 64, block_size = 16, dtype = 'bf16' }",
        ),
    ],
)
def test_a_variant_that_leaves_ties_open_needs_no_looser_limit(tmp_path, name, variant, kernel, shape):
    strict = run_here(small_contract(tmp_path, name, "", shape), kernel, cases=8)
    assert any(case.verdict == "fail" for case in strict.cases if case.id.startswith("bank"))
    assert (
        run_here(small_contract(tmp_path, name, f"variant = '{variant}'", shape), kernel, cases=8).verdict
        == "pass"
    )

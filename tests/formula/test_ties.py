"""The probes that put values on and beside the ties of a formula's rounding points."""

import pytest
import torch

from kernelproof._mutation import catalogue
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from support.running import checks, run_here

DTYPES = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16, "f16": torch.float16}
NUMBER, BY_ROW = "kp.number(0.01, 2)", 'kp.activations("m", 1, dtype="f32")'


def write(folder, given, body, scale=NUMBER):
    path = folder / "ops.py"
    path.write_text(
        "from kernelproof import formula as kp\n"
        f'@kp.operation({{"x": kp.activations("m", "k", dtype="{given}"), "s": {scale}}},\n'
        '    shapes=[{"m": 33, "k": 203}])\n'
        f"def static(x, s):\n    return {body}\n"
    )
    return str(path)


def cast(y, rounding):
    return (y.clamp(-448, 448) if rounding == "fp8" else y).to(DTYPES[rounding])


def ties_toward_zero(y, rounding):
    """Wrong on ties and one ulp above them, and nowhere else."""
    return cast(torch.nextafter(y, y * 0), rounding)


@pytest.mark.parametrize("scale", [NUMBER, BY_ROW])
@pytest.mark.parametrize("rounding", DTYPES)
@pytest.mark.parametrize("given", ["f32", "f16", "bf16"])
def test_a_reciprocal_and_a_wrong_tie_fail_a_true_division(tmp_path, given, rounding, scale):
    source = write(tmp_path, given, f"kp.{rounding}(kp.divide(x, s))", scale)
    kernels = (
        lambda x, s: cast(x.float() / s, rounding),
        lambda x, s: cast(x.float() * (1 / s), rounding),
        lambda x, s: ties_toward_zero(x.float() / s, rounding),
    )
    assert [checks(run_here(source, each, cases=0)) for each in kernels] == [
        set(),
        {"envelope"},
        {"envelope"},
    ]


@pytest.mark.parametrize(
    ("given", "rounding", "step"),
    [("f32", "fp8", "x / s"), ("f32", "f16", "x * s"), ("bf16", "bf16", "x * s"), ("f32", "bf16", "x + s")],
)
def test_a_wrong_tie_fails_after_any_step_that_can_be_exact(tmp_path, given, rounding, step):
    def kernel(rounded):
        return lambda x, s: rounded(eval(step, {"x": x.float(), "s": s}), rounding)

    source = write(tmp_path, given, f"kp.{rounding}({step})")
    found = [checks(run_here(source, kernel(each), cases=0)) for each in (cast, ties_toward_zero)]
    assert found == [set(), {"envelope"}]


@pytest.mark.parametrize("wrong", [0, 1])
def test_each_rounding_point_gets_ties(tmp_path, wrong):
    def kernel(x, s):
        first, second = (ties_toward_zero if i == wrong else cast for i in range(2))
        return first(x * s, "f16"), second(x[:, 1:] / s, "fp8")

    source = write(tmp_path, "f32", "kp.f16(x * s), kp.fp8(kp.divide(x[:, 1:], s))")
    assert checks(run_here(source, kernel, cases=0)) == {"envelope"}


@pytest.mark.parametrize("given", ["f32", "f16", "bf16"])
def test_no_mutant_of_a_static_quantizer_survives(tmp_path, given):
    contract = load_contract(write(tmp_path, given, "kp.fp8(kp.divide(x, s))"))
    assert catalogue.mutate(contract, open_bank("synthetic"), Options(device="cpu", cases=1)).problems == []

"""E2M1 codes two to a byte, and scales in E8M0, bfloat16 and float16."""

import ml_dtypes
import numpy as np
import pytest

from kernelproof import formula as kp
from kernelproof._errors import InputError
from kernelproof._mutation import catalogue
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.oracles._formats import BF16, E2M1, E8M0
from kernelproof.oracles._tape.dtypes import narrow, widen

GEMM = """
import ml_dtypes
import numpy as np
import torch
from kernelproof import formula as kp

@kp.operation(
    {{
        "x": kp.activations("m", "k", dtype="{codes}"),
        "weight": kp.weights("n", "k", dtype="{codes}"),
        "x_scale": kp.scales("x", (1, 32), "{scales}"),
        "weight_scale": kp.scales("weight", (1, 32), "{scales}"),
    }},
    multiple_of={{"k": 32}},
    shapes=[{{"m": 9, "n": 37, "k": 256}}],
    sweep=False,
)
def gemm(x, weight, x_scale, weight_scale):
    return kp.bf16(kp.dot(kp.dequantize(x, x_scale), kp.dequantize(weight, weight_scale)))

def dequantized(codes, scale):
    if codes.dtype == torch.uint8:
        nibbles = np.stack([codes.numpy() % 16, codes.numpy() // 16], -1).reshape(len(codes), -1)
        codes = torch.tensor(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    scale = 2 ** (scale.double() - 127) if scale.dtype == torch.uint8 else scale
    return codes.float() * scale.float().repeat_interleave(32, 1)

@gemm.sound
def kernel(x, weight, x_scale, weight_scale):
    return (dequantized(x, x_scale) @ dequantized(weight, weight_scale).T).bfloat16()
"""


@pytest.mark.parametrize(
    ("codes", "scales", "fault"),
    [
        ("fp4", "e8m0", "`weight` has its nibbles swapped"),
        ("fp8", "e8m0", "`x_scale` is read with a bias of 128"),
        ("fp4", "f16", "`x` has its subnormals flushed"),
    ],
)
def test_a_block_scaled_gemm_is_one_line(tmp_path, codes, scales, fault):
    (path := tmp_path / f"gemm_{codes}_{scales}.py").write_text(GEMM.format(codes=codes, scales=scales))
    report = catalogue.mutate(
        load_contract(str(path)), open_bank("synthetic"), Options(device="cpu", cases=1)
    )
    assert [(each.name, each.outcome, each.message) for each in report.problems] == []
    assert fault in [each.name for each in report.mutants]
    assert "kernel" in [each.name for each in report.sound]


@pytest.mark.parametrize(("dtype", "count"), [(E2M1.dtype, 16), (E8M0.dtype, 256)])
def test_every_code_has_the_value_that_ml_dtypes_gives_it(dtype, count):
    codes = np.arange(count, dtype=np.uint8).view(dtype)
    assert widen(codes).tobytes() == codes.astype(np.float64).tobytes()
    assert narrow(widen(codes), dtype).tobytes() == codes.tobytes()


def test_e2m1_rounds_as_ml_dtypes_does():
    patterns = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(np.float32)
    values = patterns[~np.isnan(patterns)]
    values = np.concatenate(
        [np.nextafter(values, np.float32(-9)), values, np.nextafter(values, np.float32(9))]
    )
    assert (
        narrow(values.astype(np.float64), E2M1.dtype).tobytes()
        == values.astype(ml_dtypes.float4_e2m1fn).tobytes()
    )


def test_the_even_element_is_in_the_low_nibble():
    @kp.operation({"x": kp.activations("m", "k", dtype="fp4"), "scale": kp.scales("x", (1, 2), "e8m0")})
    def dequantize(x, scale):
        return kp.f32(kp.dequantize(x, scale))

    assert dequantize(np.uint8([[0x71, 0x2B]]), np.uint8([[127, 130]])).tolist() == [[0.5, 6, -12, 8]]


def test_a_row_of_fp4_codes_fills_whole_bytes(tmp_path):
    with pytest.raises(ValueError, match="x: an fp4 operand has an even last dimension"):
        kp.operation({"x": kp.activations("m", 3, dtype="fp4")})(lambda x: x)
    source = (
        GEMM.format(codes="fp4", scales="e8m0").replace('multiple_of={"k": 32},', "").replace("256", "33")
    )
    (path := tmp_path / "odd.py").write_text(source)
    with pytest.raises(InputError, match="multiple of 2"):
        load_contract(str(path))

"""`check --calls`: kernels judged on recorded calls."""

import json
import shlex
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kernelproof.kernels._torch.kv import kv_store
from kernelproof.testing import assert_contract
from support.recording import record, run, save, write

KERNELS = """
    def gemm(x, weight, scale):
        return (x.float() @ weight.float().T * scale).bfloat16()

    def ignores_strides(x, weight, scale):
        return gemm(x.as_strided(x.shape, (x.shape[1], 1)), weight, scale)
"""


def gemm(x, weight, scale):
    return (x.float() @ weight.float().T * scale).bfloat16()


def operands(m=3, n=5, k=7):
    generator = torch.Generator().manual_seed(m)
    x, weight = (torch.randn(rows, k, generator=generator) for rows in (m, n))
    return {"x": x.bfloat16(), "weight": weight.to(torch.float8_e4m3fn), "scale": torch.full([n], 0.3)}


def test_a_programs_calls_are_cases_with_their_strides_and_a_command_that_repeats_them(tmp_path):
    serve = """
        import torch
        from kernels_here import gemm
        weight, scale = torch.randn(5, 7).to(torch.float8_e4m3fn), torch.rand(5)
        gemm(torch.randn(3, 7).bfloat16(), weight, scale=scale)
        gemm(torch.randn(7, 4).bfloat16().T, weight, scale)
    """
    write(tmp_path, kernels_here=KERNELS, serve=serve)
    record(tmp_path, "kernels_here:gemm")
    kernels = ["--kernel", "kernels_here.py:gemm", "--kernel", "kernels_here.py:ignores_strides"]
    done = run(tmp_path, "check", "gemm_row", *kernels, "--calls", "calls", "--json", "out.json")
    assert done.returncode == 1 and "x bfloat16[4, 7] strides [1, 4]" in done.stdout, done.stderr
    assert "Only recorded calls ran" in done.stdout and "synthetic" not in done.stdout
    sound, faulty = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [each["id"] for each in sound["cases"]] == sorted(f.stem for f in (tmp_path / "calls").iterdir())
    assert [[case["verdict"] for case in each["cases"]] for each in (sound, faulty)] == [
        ["pass", "pass"],
        ["pass", "fail"],
    ]
    again = run(tmp_path, *shlex.split(faulty["cases"][1]["repeat"])[1:])
    assert again.returncode == 1 and "1 of 1 cases did not pass" in again.stdout


def test_parameters_take_arguments_by_name_then_attributes_then_in_order(tmp_path):
    x, weight, scale = operands().values()
    save(tmp_path, {"scale": scale, "input": x, "w": weight, "out": x, "bias": None}, "reordered")
    save(tmp_path, {"self": SimpleNamespace(scale=scale, weight=weight, other=x), "input": x}, "method")
    seen = []
    assert_contract(lambda *given: seen.append(given[0].clone()) or gemm(*given), "gemm_row", calls=tmp_path)
    assert len(seen) >= 2 and all(each.equal(x) for each in seen)


def test_writes_in_place_are_judged(tmp_path):
    k, cache = torch.randn(3, 2, 8).bfloat16(), torch.ones(2, 4, 2, 8).to(torch.float8_e4m3fn)
    tensors = {"k": k, "v": -k, "k_cache": cache, "v_cache": cache, "slot_mapping": torch.tensor([5, -1, 0])}
    save(tmp_path, tensors | {"k_scale": 0.1, "v_scale": 2})
    assert_contract(kv_store, "kv_store", calls=tmp_path)
    with pytest.raises(AssertionError, match=r"(?s)worst: k_cache.*add case='call-1'"):
        assert_contract(lambda *given: kv_store(*given[:5], 1.0, 1.0), "kv_store", calls=tmp_path)


def test_the_limits_of_a_contract_bind(tmp_path):
    save(tmp_path, operands(64, 64, 4096))
    (limited := tmp_path / "limited.toml").write_text(
        'extends = "gemm_row"\n[implementation]\nmax_rrmse = 1e-9\nexcuse_inside_envelope = false'
    )

    def in_turn(x, weight, scale):
        return (
            sum(a[:, None] * b for a, b in zip(x.float().T, weight.float().T * scale, strict=True))
        ).bfloat16()

    assert_contract(in_turn, "gemm_row", calls=tmp_path)
    with pytest.raises(AssertionError, match="the limit is 1e-09"):
        assert_contract(in_turn, limited, calls=tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": torch.ones(3, 7)}, "`x` is a tensor of float32, and must be a tensor of bfloat16"),
        ({"x": torch.ones(1, 3, 7).bfloat16()}, r"`x` has the shape \[1, 3, 7\], and must have 2 dimensions"),
        ({"x": torch.ones(3, 8).bfloat16()}, r"x bfloat16\[3, 8\]"),
        ({"scale": torch.ones(4)}, r"scale float32\[4\]"),
        ({"scale": None}, "`scale` is None"),
        ({"scale": len}, "of the type builtin_function_or_method"),
        ({"weight": torch.ones(5, 7).to(torch.float8_e4m3fnuz)}, "float8_e4m3fnuz"),
        ({"bias": torch.ones(5)}, "no parameter takes its argument `bias`"),
    ],
)
def test_a_call_that_does_not_fit_is_bad_input(tmp_path, change, cause):
    save(tmp_path, operands(), "call-1")
    save(tmp_path, operands() | change, "call-2")
    with pytest.raises(ValueError, match=r"call-2.*does not fit gemm_row") as raised:
        assert_contract(gemm, "gemm_row", calls=tmp_path)
    assert raised.match(cause)


def test_calls_of_which_nothing_can_be_judged_are_skipped_and_alone_are_no_pass(tmp_path):
    def quantize(x):
        scale = x.float().abs().amax(1, keepdim=True) / 448
        return (x.float() / scale).to(torch.float8_e4m3fn), scale[:, 0]

    save(tmp_path, {"x": torch.ones(0, 8).bfloat16()}, "no-tokens")
    save(tmp_path, {"x": torch.full([2, 8], torch.inf).bfloat16()}, "uninitialized")
    with pytest.raises(AssertionError, match=r"No evidence.*first tensor is empty.*cannot be judged"):
        assert_contract(quantize, "quantize_token", calls=tmp_path)
    save(tmp_path, {"x": operands()["x"]})
    with pytest.warns(UserWarning, match="Skipped 2 of 3 cases"):
        assert_contract(quantize, "quantize_token", calls=tmp_path)


def newer(path):
    with safe_open(path, "pt") as file:
        metadata = {key: text.replace('"format": 1', '"format": 2') for key, text in file.metadata().items()}
    save_file({name: each.clone() for name, each in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7e"), "checksum does not match"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"[7, 1]", b"[1, 3]")), "checksum"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: torch.save({}, path), "is damaged"),
        (lambda path: save_file(operands(), path), "is not a call that `kernelproof record` saved"),
        (newer, "has format 2, which needs a newer kernelproof"),
        (lambda path: path.unlink(), "holds no recorded calls"),
        (lambda path: (path.unlink(), path.parent.rmdir()), "No such file"),
    ],
)
def test_a_damaged_or_newer_file_is_bad_input(tmp_path, damage, cause):
    damage(save(tmp_path, operands()))
    with pytest.raises(ValueError, match=cause):
        assert_contract(gemm, "gemm_row", calls=tmp_path)


def test_an_operation_of_ones_own_judges_calls_at_sizes_that_it_does_not_list(tmp_path):
    operation = """
        import kernelproof.formula as kp

        @kp.operation({"x": kp.activations("m", "k"), "w": kp.weights("k")}, shapes=[{"m": 1, "k": 8}])
        def weighted(x, w):
            return kp.bf16(x * w)
    """
    write(tmp_path, own=operation)
    source, x = f"{tmp_path}/own.py:weighted", operands(11, 1, 13)["x"]
    save(tmp_path, {"x": x, "w": x[0]})
    assert_contract(torch.mul, source, calls=tmp_path)
    with pytest.raises(AssertionError, match="outside the envelope"):
        assert_contract(torch.add, source, calls=tmp_path)

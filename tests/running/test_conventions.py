"""A kernel that only a convention keeps from passing is told which lines to add."""

import re
from itertools import count
from pathlib import Path

import pytest
import torch

from kernelproof._execution.backends import in_processes
from kernelproof._results.terminal import explain
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import run_here, small_contract


def dense(tensor):
    """As a kernel reads it that ignores strides."""
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride())


def decode(codes):
    return dense(codes).float()


def store(k, v, k_cache, v_cache, *rest):
    """It ignores the strides of `k`, and takes any cache for E4M3."""
    _torch.kv_store(dense(k), v, *(each.view(torch.float8_e4m3fn) for each in (k_cache, v_cache)), *rest)


def lines_to_add(result):
    text = explain(result)
    assert result.verdict != "pass" and "values are right" in text and "matches:" not in text
    return "".join(re.findall(r"(?m)^\w+ ?=.*\n", text + "\n"))


@pytest.mark.parametrize(
    ("parent", "kernel", "keys"), [("e4m3_decode", decode, 1), ("kv_store", store, 2)], ids=["views", "both"]
)
def test_the_lines_make_a_file_pass(tmp_path, parent, kernel, keys):
    path = Path(small_contract(tmp_path, parent, "[implementation]\nbyte_identical = true"))
    lines = lines_to_add(run_here(str(path), kernel))
    path.write_text(lines + path.read_text())
    assert lines.count("\n") == keys and run_here(str(path), kernel).verdict == "pass"


def test_for_a_built_in_contract_the_lines_are_a_whole_file(tmp_path):
    (tmp_path / "mine.toml").write_text(lines_to_add(run_here("e4m3_decode", decode)))
    assert run_here(str(tmp_path / "mine.toml"), decode).verdict == "pass"


def test_for_an_operation_the_lines_are_keywords(tmp_path):
    source = (
        "from kernelproof import formula as kp\n"
        '@kp.operation({{"x": kp.activations("m", "k")}}, shapes=[{{"m": 3, "k": 8}}],\n{})\n'
        "def double(x):\n    return kp.bf16(x * 2)\n"
    )
    (tmp_path / "a.py").write_text(source.format(""))
    lines = lines_to_add(run_here(f"{tmp_path}/a.py:double", lambda x: dense(x) * 2))
    (tmp_path / "b.py").write_text(source.format(lines))
    assert run_here(f"{tmp_path}/b.py:double", lambda x: dense(x) * 2).verdict == "pass"


def test_a_key_that_the_file_has_already_is_to_be_replaced(tmp_path):
    result = run_here(small_contract(tmp_path, "kv_store", 'refuses = ["e5m2"]'), store)
    assert "in place of its `refuses`" in result.advice


def test_nothing_is_advised_if_any_one_plain_call_is_wrong(tmp_path):
    contract, first = small_contract(tmp_path, "e4m3_decode"), {}
    cases = run_here(contract, lambda codes: first.setdefault(codes.view(torch.uint8).sum().item(), 0)).cases
    assert len(first) > 2 and any("views" in case.id for case in cases)
    for spoilt in first:
        calls = count()

        def kernel(codes, spoilt=spoilt, calls=calls):
            once = codes.view(torch.uint8).sum().item() == spoilt and not next(calls)
            return decode(codes) + 1 if once else decode(codes)

        result = run_here(contract, kernel)
        plain = [f for case in result.cases for f in case.findings if not f.message.endswith(")")]
        assert result.verdict == "fail" and (result.advice is None) == bool(plain)


def test_nothing_is_advised_against_a_layout_that_is_required_or_from_one_case(tmp_path):
    required = run_here(small_contract(tmp_path, "e4m3_decode", 'layouts = ["padded"]'), decode)
    one = run_here(
        small_contract(tmp_path, "e4m3_decode"), decode, case="probe-strided-views-size19x33-seed0"
    )
    assert [(each.verdict, each.advice) for each in (required, one)] == [("fail", None)] * 2


def test_another_variant_is_named_but_its_values_are_not_called_right(tmp_path):
    result = run_here(small_contract(tmp_path, "kv_store"), _torch.kv_store_reciprocal)
    assert 'variant = "reciprocal"' in result.advice and "values are right" not in result.advice


def store_unsaturated_from(limit):
    def kernel(k, v, k_cache, v_cache, slots, k_scale, v_scale):
        k = k.masked_fill((k.float() / k_scale).abs() >= limit, torch.nan)
        _torch.kv_store(k, v, k_cache, v_cache, slots, k_scale, v_scale)

    return kernel


def test_a_store_is_told_if_only_infinities_are_in_its_way_but_not_if_finite_values_overflow(tmp_path):
    contract = small_contract(tmp_path, "kv_store")
    advice = run_here(contract, store_unsaturated_from(torch.inf)).advice
    assert 'variant = "approximate-finite"' in advice and "may store anything for an infinity" in advice
    assert run_here(contract, store_unsaturated_from(1e6)).advice is None


def floored(floor, largest=448):
    def kernel(x):
        scale = x.float().abs().amax(1).clamp_min(floor) / largest
        return (x.float() / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    return kernel


def test_a_floor_under_amax_is_measured_and_its_line_makes_the_kernel_pass(tmp_path):
    path = Path(small_contract(tmp_path, "quantize_token", shapes="{ m = 5, k = 64 }"))
    lines = lines_to_add(run_here(str(path), floored(1e-10)))
    path.write_text(lines + path.read_text())
    assert lines == "amax_floor = 1e-10\n" and run_here(str(path), floored(1e-10)).verdict == "pass"


@pytest.mark.parametrize("kernel", [floored(1e-10, 447), floored(0.5)], ids=["every scale", "no floor"])
def test_no_floor_excuses_scales_that_are_wrong(tmp_path, kernel):
    result = run_here(small_contract(tmp_path, "quantize_token", shapes="{ m = 5, k = 64 }"), kernel)
    assert (result.verdict, result.advice) == ("fail", None)


def test_a_crash_on_a_view_is_advised_on_but_not_one_on_plain_operands(tmp_path):
    source = "import os\nf = lambda codes: codes.float() if {} else os._exit(3)\n"
    for condition, advised in (("codes.is_contiguous()", True), ("codes.float().isfinite().all()", False)):
        (tmp_path / "k.py").write_text(source.format(condition))
        contract = load_contract(small_contract(tmp_path, "e4m3_decode", shapes="{ size = [1, 33] }"))
        with Runner(Options("synthetic", "cpu", 1), in_processes) as runner:
            (result,) = runner.run(contract, [f"{tmp_path}/k.py:f"])
        assert (result.verdict, bool(result.advice)) == ("error", advised)


def test_nothing_is_advised_that_would_end_in_no_evidence(tmp_path):
    result = run_here(small_contract(tmp_path, "e4m3_decode"), decode, device="gfx950")
    assert (result.verdict, result.advice) == ("fail", None)


def test_the_lines_for_a_variant_go_under_its_table(tmp_path):
    path = Path(small_contract(tmp_path, "e4m3_decode", "[variants.mine]\ncases = 1\n"))
    result = run_here(f"{path}:mine", decode)
    assert f"under [variants.mine] in {path}" in result.advice
    path.write_text(path.read_text() + lines_to_add(result))
    assert run_here(f"{path}:mine", decode).verdict == "pass"

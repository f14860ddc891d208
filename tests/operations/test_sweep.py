"""Faults in a narrow band of sizes, and kernels that are made for their contract's shapes alone."""

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._running.cases import plan
from kernelproof._running.prepared import PreparedCase
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import failing_cases, run_here, small_contract

DOUBLE = """
from kernelproof import formula as kp

@kp.operation({{"x": kp.activations("m", "k")}}, {keys})
def double(x):
    return kp.{rounding}({formula})
"""
DECODE = "heads = 8, kv_heads = 1, head_size = 128, block_size = 16, dtype = 'bf16'"


def own(folder, *shapes, formula="x * 2", rounding="bf16", **keys):
    keys["shapes"] = [{"m": m, "k": k} for m, k in shapes]
    path = folder / "double.py"
    stated = ", ".join(f"{key}={value!r}" for key, value in keys.items())
    path.write_text(DOUBLE.format(keys=stated, formula=formula, rounding=rounding))
    return f"{path}:double"


def swept(source, dimension):
    cases = [c for c in plan(load_contract(source), 0, 0) if c.sweep and c.sweep.dimension == dimension]
    return {getattr(case.shape, dimension) for case in cases}


def wrong_in(sound, size, first, last):
    """The last element of the first result is negated when `size` of the operands lies in the band."""

    def kernel(*operands):
        result = sound(*operands)
        if first <= size(*operands) <= last:
            (result[0] if isinstance(result, tuple) else result).view(-1).view(torch.uint8)[-1] ^= 0xC0
        return result

    return kernel


@pytest.mark.parametrize(
    ("name", "dimension", "axis", "first", "last"),
    [
        ("gemm_row", "m", (0, 0), 121, 127),
        ("gemm_row", "n", (1, 0), 497, 511),
        ("gemm_group64", "k", (0, 1), 512, 512),
        ("gemm_w8a8", "k", (0, 1), 1017, 1023),
        ("gemm_w8a8_block", "m", (0, 0), 257, 260),
        ("prepack_row", "k", (0, 1), 381, 383),
        ("quantize_token", "m", (0, 0), 513, 515),
        ("quantize_tensor", "k", (0, 1), 236, 239),
        ("e4m3_decode", "size", (0, -1), 252, 255),
    ],
)
def test_a_narrow_band_of_sizes_shows(name, dimension, axis, first, last):
    kernel = wrong_in(getattr(_torch, name), lambda *all: all[axis[0]].shape[axis[1]], first, last)
    assert failing_cases(name, kernel, f"probe-sweep-{dimension}-*", first_only=True)


def test_a_store_that_drops_the_last_token_of_some_batches():
    def kernel(k, v, k_cache, v_cache, slots, *scales):
        count = len(k) - (250 <= len(k) <= 255)
        _torch.kv_store(k[:count], v[:count], k_cache, v_cache, slots[:count], *scales)

    assert failing_cases("kv_store", kernel, "probe-sweep-*", first_only=True)


@pytest.mark.parametrize(
    ("first", "last", "change"),
    [(241, 255, 1), (505, 511, -1), (513, 514, -1), (300, 303, -1), (1521, 1535, -1)],
)
def test_one_position_too_many_or_few_in_a_band_of_lengths(tmp_path, first, last, change):
    def kernel(q, k_cache, v_cache, table, lengths, *rest):
        lengths = lengths + change * ((first <= lengths) & (lengths <= last)).int()
        return _torch.kv_read(q, k_cache, v_cache, table, lengths, *rest)

    contract = tmp_path / "decode.toml"
    contract.write_text(f'extends = "kv_read"\nshapes = [{{ lengths = [17, 200], {DECODE} }}]')
    assert failing_cases(str(contract), kernel, "probe-sweep-lengths-*", first_only=True)


def test_lengths_are_swept_in_prefill_too():
    def is_hit(q, k_cache, v_cache, table, lengths, starts, *scales):
        return int(((lengths >= 177) & (lengths <= 191) & (starts.diff() > 1)).any())

    kernel = wrong_in(_torch.kv_read, is_hit, 1, 1)
    assert failing_cases("kv_read", kernel, "probe-sweep-*-headsize8-*", first_only=True)


def test_lengths_are_swept_at_each_geometry_of_the_contract():
    contract = load_contract("kv_read")
    batches = [
        case.shape for case in plan(contract, 0, 0) if case.sweep and case.sweep.dimension == "lengths"
    ]
    for own_shape in contract.shapes:
        same = [s for s in batches if (s.heads, s.dtype) == (own_shape.heads, own_shape.dtype)]
        assert {127, 255, 257, 511, 513, 1023} <= {length for shape in same for length in shape.lengths}
        assert {255, 511} <= {max(shape.lengths) for shape in same}
    assert set(range(1, 529)) <= {length for shape in batches for length in shape.lengths}


@pytest.mark.parametrize(
    ("dimension", "is_hit"),
    [
        ("queries", lambda counts: ((counts >= 249) & (counts <= 255)).any()),
        ("requests", lambda counts: 512 <= len(counts) < 1024),
    ],
)
def test_query_counts_and_batch_sizes_of_the_kv_read_are_swept(dimension, is_hit):
    kernel = wrong_in(_torch.kv_read, lambda *operands: int(is_hit(operands[5].diff())), 1, 1)
    assert failing_cases("kv_read", kernel, f"probe-sweep-{dimension}-*", first_only=True)


def test_a_decode_contract_gets_no_prefill(tmp_path):
    contract = small_contract(tmp_path, "kv_read", "sweep = {}", f"{{ lengths = [17, 200], {DECODE} }}")
    assert all(max(case.shape.query_counts) == 1 for case in plan(load_contract(contract), 0, 0))


@pytest.mark.parametrize(
    ("shapes", "first", "last"),
    [
        ([(16, 64), (131, 64)], 512, 1 << 20),
        ([(16, 64)], 512, 1 << 20),
        ([(16, 64), (64, 64)], 249, 255),
        ([(16, 8), (131, 8)], 4096, 1 << 20),
    ],
)
def test_rows_of_a_users_operation_are_swept(tmp_path, shapes, first, last):
    result = run_here(own(tmp_path, *shapes), wrong_in(lambda x: x * 2, len, first, last))
    failed = [case for case in result.cases if case.verdict == "fail"]
    assert result.verdict == "fail" and all("sweep-m" in case.id for case in failed)
    assert "sweep = { m = LARGEST }" in failed[0].notes[-1]


@pytest.mark.parametrize(
    ("shapes", "axis", "first", "last"),
    [
        ([(16, 8)], 0, 129, 191),
        ([(16, 8), (64, 8)], 0, 145, 159),
        ([(1, 16), (1, 512)], 1, 145, 159),
        ([(1, 3), (1, 230)], 1, 241, 255),
    ],
)
def test_a_band_that_holds_a_scout_is_not_taken_for_the_kernels_limit(tmp_path, shapes, axis, first, last):
    kernel = wrong_in(lambda x: x * 2, lambda x: x.shape[axis], first, last)
    assert run_here(own(tmp_path, *shapes), kernel).verdict == "fail"


@pytest.mark.parametrize(
    ("name", "shapes", "dimension", "size"),
    [
        ("gemm_row", "{ m = 16, n = 8, k = 32 }", "m", lambda x, *rest: len(x)),
        ("gemm_row", "{ m = 1, n = 8, k = 32 }, { m = 1, n = 3, k = 32 }", "n", lambda x, w, s: len(w)),
        ("kv_read", f"{{ lengths = [5, 37], {DECODE} }}", "requests", lambda q, *rest: len(q)),
    ],
)
def test_a_size_of_one_is_swept(tmp_path, name, shapes, dimension, size):
    contract, kernel = small_contract(tmp_path, name, "sweep = {}", shapes), getattr(_torch, name)
    assert failing_cases(
        contract, wrong_in(kernel, size, 1, 1), f"probe-sweep-{dimension}-*", first_only=True
    )


def test_a_store_of_one_token_is_swept(tmp_path):
    def kernel(k, v, k_cache, v_cache, slots, k_scale, v_scale):
        _torch.kv_store(k, v, k_cache, v_cache, slots, k_scale, k_scale if len(k) == 1 else v_scale)

    assert run_here(small_contract(tmp_path, "kv_store", "sweep = {}"), kernel).verdict == "fail"


@pytest.mark.parametrize(
    ("axis", "first", "last"), [(0, 17, 32), (0, 65, 128), (0, 1025, 1 << 20), (1, 1025, 1 << 20)]
)
def test_a_path_for_some_sizes_is_held_to_its_roundings(tmp_path, axis, first, last):
    def kernel(x, weight, scale):
        weight = weight.float() * scale[:, None]
        return (
            x.float() @ (weight.bfloat16().float() if first <= x.shape[axis] <= last else weight).T
        ).bfloat16()

    shapes = "{ m = 1, n = 24, k = 32 }, { m = 16, n = 24, k = 33 }"
    contract = small_contract(tmp_path, "gemm_row", "sweep = {}", shapes)
    assert failing_cases(contract, kernel, f"probe-sweep-{'mk'[axis]}-*", first_only=True)


def test_a_size_that_never_varies_is_kept(tmp_path):
    contract = own(tmp_path, (16, 64), (131, 64))
    assert {case.shape.k for case in plan(load_contract(contract), 0, 0)} == {64}
    assert not any(case.sweep for case in plan(load_contract("mla_gate"), 0, 0))


def only_whole_tiles(x):
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    out[: len(x) // 16 * 16] = x[: len(x) // 16 * 16] * 2
    return out


def one_tile(x):
    return torch.cat([x[:64] * 2, x[64:]])


def asserting(x):
    assert len(x) in (16, 131)
    return x * 2


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        (only_whole_tiles, [(16, 64), (48, 64)]),
        (one_tile, [(16, 64)]),
        (lambda x: x * (2 + len(x) % 2), [(16, 64), (48, 64)]),
        (lambda x: x.reshape(16, 64) * 2, [(16, 64)]),
        (asserting, [(16, 64), (131, 64)]),
    ],
)
def test_a_kernel_for_the_declared_shapes_alone_passes(tmp_path, kernel, shapes):
    result = run_here(own(tmp_path, *shapes), kernel)
    assert result.verdict == "pass"
    assert any("`m`" in case.reason for case in result.cases if case.verdict == "skipped")


def test_a_contract_can_require_every_size(tmp_path):
    assert run_here(own(tmp_path, (16, 64), (131, 64), sweep=True), asserting).verdict == "error"


def refusing_ragged_rows(x):
    if len(x) % 16:
        raise ValueError("m must be a multiple of 16")
    return x * 2


@pytest.mark.parametrize("shapes", [[(16, 8)], [(16, 8), (64, 8)]])
@pytest.mark.parametrize("kernel", [only_whole_tiles, refusing_ragged_rows])
def test_a_required_sweep_has_ragged_sizes_though_the_listed_are_aligned(tmp_path, kernel, shapes):
    assert run_here(own(tmp_path, *shapes, sweep=True), kernel).verdict == "fail"


def test_a_skip_tells_wrong_results_from_a_refusal(tmp_path):
    for kernel, words in ((only_whole_tiles, "it is wrong at"), (refusing_ragged_rows, "it refuses")):
        result = run_here(own(tmp_path, (16, 8), (64, 8)), kernel)
        (reason,) = {case.reason for case in result.cases if case.verdict == "skipped"}
        assert reason.startswith(words)


def test_a_contract_bounds_the_sweep_or_turns_it_off(tmp_path_factory):
    def sizes(dimension, **keys):
        return swept(own(tmp_path_factory.mktemp("own"), (1, 64), (16, 64), **keys), dimension)

    assert max(sizes("m")) > 4000 and not sizes("k")
    assert max(sizes("m", sweep={"m": 32})) == 32
    assert not sizes("m", sweep=False) and not sizes("m", sweep={"m": 0})
    assert {255, 512} <= sizes("k", sweep={"k": 512})
    with pytest.raises(InputError, match="sweep: 'rows' is unknown"):
        sizes("m", sweep={"rows": 4})


def test_sizes_that_the_formula_cannot_take_are_left_out(tmp_path):
    contract = own(tmp_path, (1, 64), (1, 128), formula="x.reshape(-1, 32) * 2")
    assert {96, 480, 576} <= swept(contract, "k") and not any(k % 32 for k in swept(contract, "k"))


def test_a_narrowed_contract_requires_no_undeclared_size(tmp_path):
    path = tmp_path / "narrow.toml"
    path.write_text('extends = "gemm_row"\nprobe_shapes = []')
    assert load_contract("gemm_row_fnuz").sweep is True and load_contract(str(path)).sweep == {}


def test_large_operands_get_few_sizes_but_a_large_batch(tmp_path):
    shapes = "{ m = 1, n = 7168, k = 7168 }, { m = 3, n = 7168, k = 7168 }"
    assert swept(small_contract(tmp_path, "gemm_row", "sweep = {}", shapes), "m") == {255, 511, 513}


@pytest.mark.parametrize("rows", [range(512, 1 << 20), range(1, 2)])
def test_a_path_that_only_some_batches_take_must_saturate_too(tmp_path, rows):
    def kernel(x):
        overflows = (x.abs() > 464) & (len(x) in rows)
        return x.float().clamp(-448, 448).masked_fill(overflows, torch.nan).to(torch.float8_e4m3fn)

    contract = own(tmp_path, (16, 64), (1, 64), formula="x", rounding="fp8")
    assert failing_cases(contract, kernel, "*saturating*", first_only=True)


def test_a_large_batch_gets_every_probe():
    def kernel(x):
        codes, scale = _torch.quantize_token(x)
        return codes, scale * (x.any(1) | (len(x) < 512))

    assert failing_cases("quantize_token", kernel, "probe-sweep-m-zeros-*")


def in_one_tile_of(width):
    return lambda x: torch.cat([x[:, :width] * 2, x[:, width:]], 1)


@pytest.mark.parametrize("width", [64, 128, 1024, 4096])
def test_a_kernel_may_hold_a_row_in_one_tile_that_covers_the_declared_ones(tmp_path, width):
    assert run_here(own(tmp_path, (1, 64), (1, 3)), in_one_tile_of(width)).verdict == "pass"


@pytest.mark.parametrize(("first", "last"), [(61, 63), (249, 255), (513, 516), (512, 1 << 20)])
def test_such_a_kernel_is_held_to_every_size_in_its_tile(tmp_path, first, last):
    kernel = wrong_in(in_one_tile_of(1024), lambda x: x.shape[1], first, last)
    assert run_here(own(tmp_path, (1, 64), (1, 3)), kernel).verdict == "fail"


def test_the_likeliest_sizes_are_emulated_unasked_even_with_long_rows(tmp_path):
    contract = load_contract(own(tmp_path, (1, 4160), (3, 4160)))
    cases = [case for case in plan(contract, 0, 0) if case.sweep and case.name == "peaks-at-the-ends"]
    skipped = {c.shape.m: PreparedCase.of(contract, c, None).job.has_stand_ins for c in cases[:8]}
    assert skipped[383] and not (skipped[255] or skipped[511] or skipped[513])

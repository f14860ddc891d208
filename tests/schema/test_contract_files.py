import pytest

from kernelproof._errors import InputError
from kernelproof._schema.load import builtin_names, load_contract
from kernelproof.operations import OPERATIONS

GEMM = 'extends = "gemm_row"\n'


def load(tmp_path, text, name="mine.toml"):
    (tmp_path / name).write_text(text)
    return load_contract(str(tmp_path / name))


def test_every_operation_has_a_contract_of_its_name_and_the_first_twelve_24_cases():
    assert all(load_contract(name).operation.name == name for name in OPERATIONS)
    first = list(OPERATIONS)[:12]
    assert [load_contract(name).cases for name in first] == [24] * 12
    assert all(load_contract(name).summary for name in builtin_names())


@pytest.mark.parametrize(
    ("text", "key", "cause"),
    [
        (GEMM + "case = 3", "case", "did you mean cases"),
        (GEMM + "[implementation]\nmax_rmse = 1e-3", "implementation.max_rmse", "did you mean max_rrmse"),
        (GEMM + "[implementaton]\nmax_rrmse = 1e-3", "implementaton", "did you mean implementation"),
        (GEMM + "[implementation]\nmax_rrmse = -1.0", "implementation.max_rrmse", "greater than or equal"),
        (GEMM + "[implementation]\nmax_rrmse = nan", "implementation.max_rrmse", "finite"),
        (GEMM + "[implementation]\nmax_nmse = inf", "implementation.max_nmse", "finite"),
        (GEMM + "[implementation]\nmax_rrmse = '1e-3'", "implementation.max_rrmse", "number"),
        (GEMM + "[implementation]\natol = true", "implementation.atol", "number"),
        (GEMM + "[implementation]\nmin_cosine = 1.5", "implementation.min_cosine", "less than or equal"),
        (GEMM + "[quantization]\nmin_cosine = -1", "quantization.min_cosine", "greater than"),
        (GEMM + "[implementation]\naccumulator = 'float33'", "implementation.accumulator", "float32"),
        (GEMM + "[implementation]\naccumulator = 'gfx1:x'", "implementation.accumulator", "no calibration"),
        (GEMM + "[implementation]\nrtol = { f32 = 0.1 }", "implementation.rtol", "one dtype"),
        (GEMM + "cases = 0", "cases", "greater than or equal to 1"),
        (GEMM + "shapes = []", "shapes", "at least 1"),
        (GEMM + "shapes = [{ m = 0 }]", "shapes[0].m", "greater than or equal to 1"),
        (GEMM + "shapes = [{ m = 1, kk = 3 }]", "shapes[0].kk", "did you mean k"),
        (GEMM + "shapes = [{ m = 1, n = 1000000, k = 1000000 }]", "shapes", "limit"),
        (GEMM + "refuses = ['e5m2']", "refuses", "unknown here"),
        (GEMM + "out_may_be = 'x'", "out_may_be", "unknown here"),
        (GEMM + "variant = 'reciprocal'", "variant", "unknown here"),
        (GEMM + "operation = 'kv_read'", "operation", "cannot change"),
        ('extends = "gemm_rw"', "extends", "did you mean gemm_row"),
        ('extends = "mine.toml"', "extends", "cycle"),
        ('extends = "gemm_group64"\nshapes = [{ m = 1, k = 65 }]', "shapes[0].k", "multiple of 64"),
        ('extends = "mla_gate"\nformat = "e4m3fnuz"', "format", "no FP8"),
        ('extends = "mla_gate"\n[quantization]\nmax_rrmse = 0.1', "quantization.max_rrmse", "no weights"),
        ('extends = "kv_read"\n[implementation]\nmax_nmse = { f32 = 1e-6 }', "max_nmse", "no limit for bf16"),
        ('extends = "kv_store"\n[implementation]\nmax_code_distance = 1', "max_code_distance", "contradicts"),
        ('operation = "gemm_row"\n[implementation]\nmax_rrmse = 0.1', "shapes", "checks nothing"),
        ("", "operation", "missing"),
        ("cases = ", "line 1", "not valid TOML"),
    ],
)
def test_a_bad_contract_names_the_file_the_key_and_the_cause(tmp_path, text, key, cause):
    with pytest.raises(InputError) as error:
        load(tmp_path, text + "\n")
    assert all(part in str(error.value) for part in ("mine.toml", key, cause))


def test_an_error_in_a_parent_names_the_parent(tmp_path):
    (tmp_path / "parent.toml").write_text(GEMM + "shapes = [{ m = -1 }]")
    with pytest.raises(InputError, match=r"parent\.toml: shapes\[0\]\.m"):
        load(tmp_path, 'extends = "parent.toml"')


def test_extends_is_relative_to_the_file_and_merges_tables_by_key(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.toml").write_text(GEMM + "cases = 5\n[implementation]\nmax_rrmse = 1e-4")
    (tmp_path / "base" / "b.toml").write_text('extends = "a.toml"\n[implementation]\nmin_snr_db = 80')
    contract = load(tmp_path, 'extends = "base/b.toml"')
    assert (contract.cases, contract.lineage) == (5, ("gemm_row",))
    assert contract.implementation.limits(None) == {
        "max_rrmse": 1e-4,
        "min_cosine": 0.99999,
        "min_snr_db": 80,
    }


def test_narrowing_the_shapes_drops_the_inherited_further_ones(tmp_path):
    assert load(tmp_path, GEMM).probe_shapes
    narrowed = load(tmp_path, GEMM + "shapes = [{ m = 1, n = 8, k = 8 }]")
    assert not narrowed.probe_shapes and not narrowed.large_shapes


def test_the_hash_follows_the_keys_in_force_and_not_the_text(tmp_path):
    strict = load_contract("gemm_row").digest
    assert load(tmp_path, GEMM + 'summary = "other words"  # and a comment').digest == strict
    assert load(tmp_path, GEMM + "[implementation]\nmax_rrmse = 6e-4").digest != strict


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "é b.toml").write_bytes(f"{GEMM}\ncases = 3\n".replace("\n", "\r\n").encode(encoding))
    assert load_contract(str(tmp_path / "é b.toml")).cases == 3


def test_a_chain_of_extends_has_a_limit(tmp_path):
    (tmp_path / "2.toml").write_text(GEMM)
    for length in range(3, 66):
        (tmp_path / f"{length}.toml").write_text(f'extends = "{length - 1}.toml"')
    assert load_contract(str(tmp_path / "64.toml")).lineage == ("gemm_row",)
    with pytest.raises(InputError, match=r"65\.toml: extends: .* limit of 64 files"):
        load_contract(str(tmp_path / "65.toml"))


def test_a_cycle_is_seen_through_a_link(tmp_path):
    (tmp_path / "again").symlink_to(".")
    with pytest.raises(InputError, match="a cycle"):
        load(tmp_path, 'extends = "again/mine.toml"')


@pytest.mark.parametrize(
    "parent",
    ["/dev/zero", ".", "~no-such-user/a.toml", "a" * 5000 + ".toml", "a\\u0000.toml", "a\\nb.toml"],
    ids=lambda parent: parent[:20],
)
def test_a_parent_that_is_no_file_gets_one_line(tmp_path, parent):
    with pytest.raises(InputError, match=r"\A.*(does not exist|not a regular file)\Z"):
        load(tmp_path, f'extends = "{parent}"')


VARIANTS = GEMM + (
    "cases = 5\n[variants.fnuz]\nformat = 'e4m3fnuz'\n"
    "[variants.tight]\nextends = 'fnuz'\nkernels = ['torch']\nimplementation.max_rrmse = 1e-4\n"
)


def test_a_variant_extends_its_file_or_another_variant_and_can_be_extended(tmp_path):
    (tmp_path / "all.toml").write_text(VARIANTS)
    tight = load_contract(f"{tmp_path}/all.toml:tight")
    assert (tight.name, tight.cases, tight.numerics.fmt.name) == ("tight", 5, "e4m3fnuz")
    assert (tight.implementation.max_rrmse, tight.kernels, tight.lineage) == (1e-4, ("torch",), ("gemm_row",))
    assert load(tmp_path, 'extends = "all.toml:tight"').digest == tight.digest
    assert load_contract(f"{tmp_path}/all.toml").digest == load(tmp_path, GEMM + "cases = 5").digest


@pytest.mark.parametrize(
    ("more", "name", "words"),
    [
        ("", "tigth", "has no variant 'tigth'.*tight"),
        ("[variants.other]\ncasess = 1", "tight", "all.toml:other: casess: unknown key"),
        ("[variants.a]\nextends = 'b'\n[variants.b]\nextends = 'a'", "a", "a cycle"),
        ("[variants.a.variants.b]", "a", "a variant has none"),
        ("[variants.a]\nkernels = ['trition']", "a", "all.toml:a: kernels: 'trition' is unknown"),
    ],
)
def test_a_bad_variant_is_named(tmp_path, more, name, words):
    (tmp_path / "all.toml").write_text(VARIANTS + more)
    with pytest.raises(InputError, match=words):
        load_contract(f"{tmp_path}/all.toml:{name}")


def test_a_built_in_variant_has_the_digest_that_stores_know_it_by():
    contract = load_contract("kv_store_aiter_fnuz")
    assert contract.lineage == ("kv_store_aiter_fnuz", "kv_store_aiter", "kv_store")
    assert contract.digest.startswith("0530340f1eb4e08a")

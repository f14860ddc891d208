import shlex
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._running.cases import find
from kernelproof._schema.load import load_contract
from support import checkpoints
from support.campaigns import contents, results, rows
from support.running import kernelproof, read_strict_json, small_contract

STORE = Path("s.db")


def from_bank(run_id=None, store=STORE):
    return [case for case in results(store, run_id)[0].cases if case.source != "probe"]


def test_runs_cover_every_matrix_before_any_comes_again(campaign):
    for night in "abcd":
        assert campaign("--run-id", night, "--cases", 10)[0] == 0
    cases = [case for night in "abcd" for case in from_bank(night)]
    matrices = [case.weights.partition("[")[0] for case in cases]
    assert len(set(matrices[:28])) == 28  # all that the synthetic bank has
    assert set(matrices[28:]) == set(matrices[:12])
    assert len({case.id for case in cases}) == 40
    planned = rows(STORE, "SELECT name FROM cases JOIN units ON units.number = unit ORDER BY cases.number")
    assert [name for (name,) in planned] == matrices


@pytest.mark.parametrize(
    ("parent", "units"),
    [
        ("kda_input", {(layer, rank) for layer in range(3) for rank in range(8)}),
        ("mla_gate", {(3, rank) for rank in range(8)}),
        ("latent_tail_bf16", {(layer, None) for layer in (1, 2, 3)}),
    ],
)
def test_a_kimi_checkpoint_rotates_by_layer_and_rank(campaign, folder, parent, units):
    bank = checkpoints.save_sharded(folder / "kimi", *checkpoints.kimi())
    contract = small_contract(folder, parent, shapes="{ m = 1, n = 16, k = 64 }")
    for night, count in (("a", 2), ("b", len(units) - 2)):
        campaign(
            "--run-id", night, "--cases", count, "--contract", contract, "--kernel", "torch", "--bank", bank
        )
    read = [case.weights for night in "ab" for case in from_bank(night)]
    sql = "SELECT name, layer, rank FROM cases JOIN units ON units.number = unit ORDER BY cases.number"
    assert [row[0] for row in rows(STORE, sql)] == read
    assert {row[1:] for row in rows(STORE, sql)} == units == set(rows(STORE, "SELECT layer, rank FROM units"))


def test_a_unit_meets_another_shape_on_the_next_lap(campaign, folder):
    contract = small_contract(folder, "gemm_row", shapes="{ m = 1, n = 8, k = 16 }, { m = 2, n = 8, k = 16 }")
    for night in "ab":
        campaign("--run-id", night, "--cases", 28, "--contract", contract)
    met = {
        (case.weights.partition("[")[0], case.id.split("-")[2]) for night in "ab" for case in from_bank(night)
    }
    assert len(met) == 56


def test_two_empty_stores_get_the_same_plan(campaign):
    for store in ("one.db", "two.db"):
        campaign(store=store)
        campaign(store=store)
    assert contents(Path("one.db")) == contents(Path("two.db"))


def test_each_kernel_waits_on_its_own(campaign):
    campaign("--run-id", "a")
    campaign("--run-id", "b", "--kernel", "mine.py:gemm_row", "--kernel", "torch")
    mine, new = ({case.id for case in each.cases if case.source != "probe"} for each in results(STORE, "b"))
    assert new == {case.id for case in from_bank("a")}
    assert not mine & new


def test_failures_are_tried_again_until_they_pass(campaign, folder):
    (folder / "broken").touch()
    assert [campaign("--run-id", night, "--cases", 2)[0] for night in "ab"] == [1, 1]
    (folder / "broken").unlink()
    assert [campaign("--run-id", night, "--cases", 2)[0] for night in "cd"] == [0, 0]
    a, b, c, d = ({case.id for case in from_bank(night)} for night in "abcd")
    assert a < b < c
    assert (len(c), len(d), c & d) == (6, 2, set())
    ids = [case.id for case in results(STORE, "b")[0].cases]
    assert len(ids) == len(set(ids))


def test_a_failure_that_cannot_be_tried_again_is_named(campaign, folder):
    (folder / "broken").touch()
    campaign("--cases", 1, "--bank", checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {}))
    assert "cannot retry 1 earlier failure of mine.py:gemm_row on small_gemm_row" in campaign()[1]
    small_contract(folder, "gemm_row", shapes="{ m = 1, n = 8, k = 16 }")
    assert "earlier failures of mine.py:gemm_row on small_gemm_row" in campaign()[1]


def test_a_later_lap_is_repeated_by_its_command_from_any_folder(campaign, folder):
    campaign("--cases", 28)
    (folder / "broken").touch()
    campaign("--cases", 3)
    case = from_bank()[-1]
    assert case.id.endswith("seed1")
    done = kernelproof(*shlex.split(case.repeat)[1:], "--json", folder / "out.json", cwd="/")
    (again,) = read_strict_json(folder / "out.json")["results"][0]["cases"]
    assert (done.returncode, again["weights"], again["implementation"]) == (
        1,
        case.weights,
        case.implementation,
    )


def test_any_entry_is_found_at_any_shape():
    contract = load_contract("gemm_row")
    for shape in contract.shapes:
        case = find(contract, f"bank-123456-{shape.label}-seed7")
        assert (case.entry, case.shape, case.seed, case.stand_in) == (123456, shape, 7, False)


def test_two_banks_share_a_result(campaign, folder):
    bank = checkpoints.save_sharded(folder / "llama", checkpoints.llama(), {})
    assert campaign("--bank", "synthetic", "--bank", bank, "--cases", 2)[0] == 0
    assert [case.source for case in from_bank()] == ["synthetic"] * 2 + ["mosaic"] * 2
    assert len({case.id for case in from_bank()}) == 4


def test_a_failure_outlasts_a_pass_by_another_file_of_its_name_and_another_spelling(campaign, folder):
    sound, contract = "from kernelproof.kernels._torch import gemm_row", "../small_gemm_row.toml"
    for team, source in (("a", "def gemm_row(x, *rest): return x"), ("b", sound)):
        (folder / team).mkdir()
        (folder / team / "k.py").write_text(source)
        (folder / team / "c.toml").write_text(
            f'contracts = ["{contract}"]\nkernels = ["k.py:gemm_row"]\nbanks = ["synthetic"]\nbudget.cases=1'
        )
    runs = [campaign("--run-id", i, file=f"{team}/c.toml")[0] for i, team in enumerate("aba")]
    runs.append(campaign("--run-id", 3, "--kernel", "./a/k.py:gemm_row", file="a/c.toml")[0])
    (first,) = from_bank("0")
    assert runs == [1, 3, 1, 1]
    assert all(first.id in [case.id for case in from_bank(run)] for run in "23")


def test_no_output_replaces_a_store(campaign, command):
    campaign()
    before = STORE.read_bytes()
    with pytest.raises(InputError, match="would overwrite a store"):
        command("check", "gemm_row", "--json", STORE)
    assert STORE.read_bytes() == before

import numpy as np

from kernelproof._checks.location import wrong_map
from kernelproof._reporting.drawings import wrong_grid
from kernelproof._reporting.gather import gather
from kernelproof.fixtures._units import Unit
from support.reports import RANKS, Case, Outcome, all_formats, night


def test_a_cell_shows_its_latest_run_and_the_worst_kernel(tmp_path):
    store = tmp_path / "store.db"
    night(store, "1", Outcome([Case(0, "fail"), Case(1, error=3e-4), Case(9, "fail")], units=RANKS))
    cases = [Case(0), Case(2), Case(3, "skipped"), Case(4, None)]
    other = Outcome([Case(2, error=2e-4)], kernel="other", units=RANKS)
    night(store, "2", Outcome(cases, units=RANKS), other, finished=False)
    (layers,) = gather(store, None).maps
    assert (layers.units, layers.covered, layers.now, layers.failed) == (744, 4, 2, [(1, "rank 1")])
    errors = [layers.cells[0, f"rank {rank}"].errors.get("implementation") for rank in range(5)]
    assert errors == [1e-4, 3e-4, 2e-4, None, None]


def test_a_changed_bank_starts_uncovered(tmp_path):
    night(tmp_path / "store.db", "1", Outcome([Case(0), Case(1)]))
    night(tmp_path / "store.db", "2", Outcome([Case(2)]), fingerprint="2")
    assert gather(tmp_path / "store.db", None).maps[0].covered == 1


def test_experts_share_a_row_and_a_matrix_may_have_no_layer(tmp_path):
    names = [
        f"model.layers.{i}.mlp.experts.{e}.w{w}.weight" for i in (0, 1) for e in range(64) for w in (1, 2)
    ]
    units = [Unit.named("matrix", name) for name in ["lm_head.weight", *names]]
    night(tmp_path / "store.db", "1", Outcome([Case(0), Case(1), Case(3)], units=units))
    page = all_formats(tmp_path / "store.db")[1]["html"]
    assert (
        "layer 0 mlp.experts.*.w1: RRMSE 1e-4, 2 of 64 matrices" in page and 'title="lm_head: RRMSE' in page
    )
    assert page.count('<th scope="row"') == 3


def test_the_map_of_wrong_elements_knows_that_the_last_cell_is_narrow():
    wrong = np.zeros((2, 97), bool)
    wrong[0, 96] = wrong[1, 0] = wrong[1, 4:7] = True
    grid = wrong_grid(wrong_map("out", wrong, ("row", "column")))
    assert grid.paths == ["M0 1h1v1h-1z", "M1 1h1v1h-1z", "M24 0h1v1h-1z"]
    assert (grid.down, grid.across, grid.caption) == ("row 0–1", "column 0–96", "out [2, 97]: 5 of 194 wrong")


def test_figures_and_limits_at_the_extremes_are_drawn(tmp_path):
    store = tmp_path / "store.db"
    exact = {"implementation": {"rrmse": 0.0, "cosine": 1.0}}
    for number, error in enumerate([0.0, float("inf"), float("nan"), 1e30, 0.0, float("nan")]):
        cases = [Case(number, "fail" if error else "pass", error), Case(20 + number, error=1e-9)]
        night(
            store,
            str(number),
            Outcome(cases),
            Outcome(cases, "a", limits=exact),
            Outcome(cases, "b", limits={}),
        )
        page = all_formats(store)[1]["html"].partition("</style>")[2]
        assert "nan" not in page and "inf" not in page
    assert "<b>NaN</b>" in page

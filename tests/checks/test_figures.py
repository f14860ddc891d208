import math

import numpy as np
import pytest

from kernelproof._checks.figures import Moments
from kernelproof._checks.location import locate
from kernelproof._checks.thresholds import breaches
from kernelproof._model.result import CaseResult, Result


def figures(y, r):
    moments = Moments()
    for pair in zip(y, r, strict=True):
        moments.add(*np.array(pair, float)[:, None])
    return moments.figures()


def test_the_four_figures():
    assert figures([4, 3], [3, 4]) == pytest.approx(
        {"rrmse": math.sqrt(2) / 5, "nmse": 0.08, "cosine": 0.96, "snr_db": 10.9691}, rel=1e-5
    )


@pytest.mark.parametrize(
    ("y", "r"), [([1, math.nan], [1, 2]), ([1, 2], [1, math.nan]), ([1, math.inf], [1, 2])]
)
def test_an_unexpected_nan_or_infinity_breaches_every_limit(y, r):
    limits = {"max_rrmse": 1e9, "max_nmse": 1e9, "min_cosine": -0.99, "min_snr_db": -1e9}
    assert len(breaches(figures(y, r), limits, "implementation")) == 4


def test_the_worst_figure_keeps_a_nan_and_names_its_case():
    values = {"a": 0.5, "b": math.nan, "c": 0.9}
    cases = [
        CaseResult(name, "fail", "native", implementation={"rrmse": v, "cosine": v})
        for name, v in values.items()
    ]
    for chosen, wanted in ((cases, ["b", "b"]), (cases[::2], ["c", "a"])):
        worst = Result("contract", "kernel", "", "", 0, cases=chosen).worst("implementation")
        assert [each.case for each in worst.values()] == wanted


@pytest.mark.parametrize(
    ("where", "text"),
    [
        (np.s_[:, 256:], "every row; column 256-299 of 300 (past the last full tile of 256)"),
        (np.s_[1, 31::32], "row 1 of 4; column 31 to 287, 9 of 300 (the last in each tile of 32)"),
        (np.s_[2:, [5, 9]], "row 2-3 of 4; column 5, 9 of 300"),
    ],
)
def test_where_the_wrong_elements_are(where, text):
    wrong = np.zeros((4, 300), bool)
    wrong[where] = True
    assert locate(wrong, ("row", "column")) == text

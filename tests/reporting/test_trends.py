import random

import pytest

from kernelproof._reporting.trends import runs_to_limit
from support.reports import LIMIT, MATRICES, Case, Outcome, changes, kinds, night


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


def nights(store, levels, cases=8, units=210, probes=0, by_unit=lambda at: 1, noise=0.05, kernels=1):
    """A case's error is its night's share of the limit, times its unit's factor and some noise."""
    rng, bank = random.Random(1), MATRICES[:units]
    for number, level in enumerate(levels):
        places = [(number * cases + i) % units for i in range(cases)]
        outcomes = [
            Outcome(
                [Case(at, error=LIMIT * level * by_unit(at) * rng.lognormvariate(0, noise)) for at in places]
                + [Case(f"p{i}", error=level * 1e-5 * (i + 1)) for i in range(probes)],
                kernel=f"k{kernel}",
                units=bank,
            )
            for kernel in range(kernels)
        ]
        night(store, str(number), *outcomes)


def ramp(start, end, count):
    return [start + (end - start) * i / (count - 1) for i in range(count)]


@pytest.mark.parametrize(
    ("levels", "setting", "cause"),
    [
        (ramp(0.2, 0.6, 12), {"units": 16}, "on the same weights"),
        (ramp(0.2, 0.6, 6), {"cases": 4, "probes": 10}, "on the probes"),
        (ramp(0.2, 0.8, 10), {}, "may be the cause"),
        ([0.2] * 20 + ramp(0.2, 0.6, 10), {"units": 24}, "on the same weights"),
        (ramp(0.3, 0.6, 60), {"cases": 4, "units": 40, "noise": 0.15}, "on the same weights"),
    ],
)
def test_a_real_trend_is_found(store, levels, setting, cause):
    nights(store, levels, **setting)
    ((kind, _, message),) = changes(store)
    assert kind == "drift" and cause in message and "implementation RRMSE" in message


@pytest.mark.parametrize("probes", [0, 10])
def test_the_noise_of_rotating_weights_is_no_warning(store, probes):
    factors = [random.Random(at).lognormvariate(0, 0.5) for at in range(210)]
    nights(
        store, [0.2] * 24, cases=4, units=50, probes=probes, by_unit=factors.__getitem__, noise=0.4, kernels=3
    )
    assert [kind for number in range(24) for kind in kinds(store, str(number))] == []


@pytest.mark.parametrize(("count", "probes"), [(20, 0), (10, 10)])
def test_error_that_grows_with_the_layer_is_no_drift(store, count, probes):
    """The worst figure rises ten nights in a row, but the last lap or the probes show no change."""
    nights(store, [0.8] * count, units=80, probes=probes, by_unit=lambda at: (at + 20) / 100, noise=0.01)
    assert kinds(store) == []


@pytest.mark.parametrize(
    "shares",
    [ramp(0.8, 0.2, 12), ramp(0.01, 0.1, 12), [0.9] * 12, [0.2] * 6 + [0.6] * 6, [*ramp(0.2, 0.8, 11), 0.2]],
    ids=["falling", "far from the limit", "near but level", "one step", "since repaired"],
)
def test_what_is_no_trend(shares):
    assert runs_to_limit(shares) is None


def test_the_time_left():
    assert runs_to_limit(ramp(0.1, 0.6, 11)) == pytest.approx(8)


@pytest.mark.parametrize("setting", [{"units": 8}, {"cases": 4, "probes": 10}, {}])
def test_a_jump_is_told_once(store, setting):
    nights(store, [0.1, 0.1, 0.5, 0.5], **setting)
    assert (kinds(store, "2"), kinds(store, "3")) == (["jump"], [])


def test_one_hard_layer_is_no_jump(store):
    nights(store, [0.1] * 4, by_unit=lambda at: 8 if at == 30 else 1)
    assert kinds(store) == []


@pytest.mark.parametrize(("bank_changes", "expected"), [(False, []), (True, ["drift", "bank"])])
def test_the_formats_error_drifts_only_with_the_bank(store, bank_changes, expected):
    for number, error in enumerate(ramp(0.02, 0.028, 8)):
        cases = [Case(number * 8 + i, format_error=error) for i in range(8)]
        night(store, str(number), Outcome(cases), fingerprint=str(number * bank_changes))
    assert kinds(store) == expected


def test_a_floor_is_watched_as_a_ceiling_is(store):
    for number, share in enumerate(ramp(0.2, 0.7, 8)):
        cases = [Case(i, error=share * LIMIT) for i in range(8)]
        night(store, str(number), Outcome(cases, limits={"implementation": {"snr_db": 66.0}}))
    ((kind, _, message),) = changes(store)
    assert kind == "drift" and "SNR went from 80.0 dB to 69.1 dB" in message


def test_a_few_weights_and_a_few_probes_together_show_a_jump(store):
    nights(store, [0.1, 0.1, 0.5], cases=4, units=4, probes=4)
    assert "had run before" in changes(store)[0][2]

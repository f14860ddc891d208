import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from kernelproof.kernels._interpreter import TooLarge, install, watch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels itself")


@triton.jit
def _count(counter, SIZE: tl.constexpr = 1):
    tl.store(counter, tl.load(counter) + tl.max(tl.full((SIZE,), 1, tl.int32)))


@triton.jit
def _endless(counter):
    while tl.load(counter) == 0:
        tl.full((1 << 20,), 0, tl.int8)


@pytest.fixture
def counter():
    return torch.zeros(1, dtype=torch.int32)


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr("kernelproof.kernels._interpreter._LIMIT", 10**8)


def test_launches_are_counted_only_inside_the_watch(counter):
    install()
    with watch(too_large=False) as seen:
        _count[(2, 3)](counter)
        _count[(1,)](counter)
    _count[(1,)](counter)
    assert (seen.launches, counter.item()) == (2, 8)


def test_a_case_marked_too_large_stops_before_any_work(counter):
    with watch(too_large=True) as seen, pytest.raises(TooLarge):
        _count[(1,)](counter)
    assert (seen.launches, counter.item()) == (1, 0)


@pytest.mark.parametrize(("grid", "size"), [((1000, 1000), 1), ((20_000,), 1 << 20)])
def test_long_work_stops_in_its_first_program_and_the_next_launch_runs(counter, grid, size):
    with watch(too_large=False), pytest.raises(TooLarge):
        _count[grid](counter, size)
    assert counter.item() == 0
    _count[(3,)](counter)
    assert counter.item() == 3


@pytest.mark.usefixtures("low_limit")
def test_an_endless_program_stops(counter):
    with watch(too_large=False), pytest.raises(TooLarge):
        _endless[(1,)](counter)


@pytest.mark.usefixtures("low_limit")
def test_work_adds_up_over_launches(counter):
    with watch(too_large=False) as seen, pytest.raises(TooLarge):
        for _ in range(100):
            _count[(20,)](counter)
    assert seen.launches > 1


def test_an_autotuned_kernel_runs_once_with_its_first_configuration(counter):
    tuned = triton.autotune([triton.Config({"SIZE": 2}), triton.Config({"SIZE": 4})], key=[])(_count)
    tuned[(1,)](counter)
    assert (tuned.best_config.kwargs, counter.item()) == ({"SIZE": 2}, 1)


def test_installing_after_triton_was_imported_is_an_error():
    script = "import triton; from kernelproof.kernels._interpreter import install; install()"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "RuntimeError: Triton was imported before" in done.stderr

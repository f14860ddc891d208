"""`kernelproof.testing.assert_reached`."""

import contextlib
import cProfile
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial, wraps

import pytest
import torch
from dispatch._layers import OPERATIONS, Layer

from kernelproof.kernels._registry import BUILTINS, Unavailable
from kernelproof.kernels._torch import e4m3_encode
from kernelproof.testing import assert_reached


def passes(kernel, action, *operation):
    try:
        with assert_reached(kernel, *operation), contextlib.suppress(ZeroDivisionError):
            action()
    except AssertionError:
        return False
    return True


def store(divisor, flavour=None):
    """Returns None, as `kv_store` does."""
    try:
        divmod(1, divisor)
    finally:
        divisor = None


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_module_without_its_wiring_goes_red(operation, monkeypatch):
    layer = Layer.loaded(operation)
    layer.assert_fast()
    # It still says that the kernel ran, and its result is still close.
    monkeypatch.setattr(layer.module, "_fused", lambda kernel, *inputs: layer.unfused())
    with pytest.raises(AssertionError, match=f"torch {operation} was never called"):
        layer.assert_fast()
    assert layer.module.last_path.kernel == "torch"


@pytest.mark.parametrize(
    "name", [("torch", "e4m3_encode"), ("kernelproof.kernels._torch:e4m3_encode",), (e4m3_encode,)]
)
def test_a_kernel_is_seen_however_it_is_held(name):
    held = partial(e4m3_encode, torch.ones(2))
    assert passes(name[0], held, *name[1:])
    assert passes(name[0], lambda: e4m3_encode(torch.ones(2)), *name[1:])
    assert not passes(name[0], lambda: torch.ones(2).to(torch.float8_e4m3fn), *name[1:])


def test_a_kernel_that_raised_into_a_fallback_does_not_count():
    assert passes(store, lambda: store(1))
    with (
        pytest.raises(AssertionError, match="never returned"),
        assert_reached(store),
        contextlib.suppress(ZeroDivisionError),
    ):
        store(0)


def test_an_exception_in_the_block_is_not_hidden():
    with pytest.raises(ZeroDivisionError), assert_reached(store):
        store(0)
    assert sys.getprofile() is None


class Launcher:
    def __call__(self):
        return self.run()

    def run(self):
        return 1


def wrap(function):
    return lambda *args: function(*args)


@pytest.mark.parametrize(
    ("kernel", "lookalike"),
    [
        (wrap(int), wrap(float)),
        (Launcher(), Launcher()),
        (Launcher().run, Launcher().run),
        (partial(store, 1), partial(store, 2)),
        (partial(store, 1, flavour="a"), partial(store, 1, flavour="b")),
        (partial(wrap(int), 1), partial(wrap(int), 2)),
    ],
)
def test_kernels_that_share_code_are_told_apart(kernel, lookalike):
    assert passes(kernel, kernel)
    assert not passes(kernel, lookalike)


def test_an_adapter_that_is_built_anew_at_each_load(monkeypatch):
    monkeypatch.setitem(BUILTINS, "torch", replace(BUILTINS["torch"], load=lambda request, device: wrap(int)))
    assert passes("torch", wrap(int), "mla_gate")
    assert not passes("torch", wrap(float), "mla_gate")


def test_a_compiled_function():
    assert passes(divmod, lambda: store(1))
    assert not passes(divmod, lambda: store(0))


def test_a_thread_started_in_the_block():
    def in_a_thread():
        thread = threading.Thread(target=store, args=[1])
        thread.start()
        thread.join()

    assert passes(store, in_a_thread)


def test_blocks_nest():
    launcher = Launcher()
    assert passes(launcher.run, lambda: passes(launcher, launcher))


def test_a_profiler_goes_on_afterwards():
    with cProfile.Profile() as profile:
        assert passes(store, lambda: store(1))
        Launcher().run()
    assert Launcher.run.__code__ in [entry.code for entry in profile.getstats()]


def test_an_unavailable_kernel_fails_and_says_why(monkeypatch):
    def absent(request, device):
        raise Unavailable("wrong architecture")

    monkeypatch.setitem(BUILTINS, "torch", replace(BUILTINS["torch"], load=absent))
    with pytest.raises(AssertionError, match="wrong architecture"), assert_reached("torch", "mla_gate"):
        pass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (("torch",), "operation"),
        (("torch", "mla_gat"), "did you mean mla_gate"),
        (("tritn", "mla_gate"), "did you mean triton"),
        ((store, "mla_gate"), "only with a built-in"),
        (("math:pi",), "cannot be watched"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(ValueError, match=message), assert_reached(*name):
        pass


def test_importing_it_does_not_import_torch():
    code = "import sys, kernelproof.testing; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_closures_of_one_factory_are_told_apart_by_any_value():
    def make(block):
        calls = 0

        def kernel():
            nonlocal calls
            calls += block

        return kernel

    fast, slow = make(1), make(2)
    assert not passes(fast, slow)
    assert passes(fast, lambda: (slow(), fast(), fast()))


def test_functions_of_one_loop_are_told_apart_by_their_defaults():
    fast, slow = (lambda tile=tile: tile for tile in (1, 2))
    assert not passes(fast, slow)
    assert passes(fast, fast) and passes(fast, lambda: fast(3))


def test_a_decorator_that_falls_back_is_not_the_kernel():
    @wraps(store)
    def guarded(divisor):
        with contextlib.suppress(ZeroDivisionError):
            store(divisor)

    assert not passes(guarded, lambda: guarded(0))
    assert passes(guarded, lambda: guarded(1))

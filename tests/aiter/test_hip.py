"""AITER's HIP cache write, compiled from its source, in the emulator."""

import pytest

from kernelproof.kernels._aiter import hip_compiler
from kernelproof.kernels._registry import Broken, Unavailable
from support.running import failing_cases

SPECIALS = "probe-specials-and-more-tokens19-*"
SOURCE = "aiter_meta/csrc/kernels/cache_kernels.cu"


@pytest.mark.parametrize("suffix", ["", "_fnuz"])
def test_only_an_infinity_is_stored_wrongly(aiter, clang, suffix):
    assert failing_cases(f"kv_store_reciprocal{suffix}", "aiter", SPECIALS)
    assert not failing_cases(f"kv_store_aiter_hip{suffix}", "aiter", SPECIALS)


@pytest.fixture
def copied(aiter, clang, machine):
    machine.copy_aiter(aiter, "aiter_meta/csrc/kernels", "aiter_meta/csrc/include")
    (machine.site / "aiter_meta/3rdparty").symlink_to(aiter.parent / "aiter_meta/3rdparty")
    return machine


def test_a_source_that_does_not_compile_is_an_error(copied):
    copied.edit(SOURCE, "1 / (*k_scale)", "1 / (*k_scales)")
    with pytest.raises(Broken, match=r"does not compile .* undeclared identifier 'k_scales'"):
        failing_cases("kv_store_aiter_hip", "aiter", SPECIALS)


def test_a_parameter_that_the_launcher_does_not_know_is_named(copied):
    copied.edit(SOURCE, "const int block_stride,", "const int block_stride, const int page_stride,")
    with pytest.raises(Unavailable, match="takes page_stride"):
        failing_cases("kv_store_aiter_hip", "aiter", SPECIALS)


def test_the_cache_of_binaries_follows_a_header(clang, tmp_path, monkeypatch):
    def build(value):
        (tmp_path / "value.h").write_text(f"constexpr int value = {value};")
        source = "#include <value.h>\n__global__ void fill(int* x) { x[threadIdx.x] = value; }"
        return hip_compiler.build(source, "gfx950", ["-O2", f"-I{tmp_path}"])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    first = build(1)
    assert build(2) != first
    for file in (tmp_path / "cache").glob("*/kernel.hsaco"):
        file.write_bytes(b"kept")
    assert build(1) == b"kept"


def test_without_a_new_enough_compiler_one_line_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "clang++").write_text("#!/bin/sh\necho Debian clang version 14.0.6\n")
    (tmp_path / "clang++").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match=r"^no HIP compiler: .*: apt install clang-22 lld-22$"):
        hip_compiler.find.__wrapped__()

"""Golden vectors for the FP8 codecs, as lines that `scanf` can read."""

from collections.abc import Iterable, Iterator

import numpy as np

from kernelproof.oracles._codec import encode
from kernelproof.oracles._formats import F32, FORMATS, Format, PowersOfTwo

VERSION = 1
_SIGN, _NAN = 1 << 31, 0x7FC00000
# As float32 bits: subnormal, least normal, largest, infinity, and NaNs that are quiet, signalling and full.
_SPECIALS = (1, 0x7FFFFF, 0x800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000, 0x7F800001, 0x7FFFFFFF)
_STEPS = (1, 1 << 13, 1 << 16)  # one ulp of float32, of float16 and of bfloat16


def vectors() -> str:
    """Gives the text of the file of FP8 vectors."""
    return file_text("kernelproof-vectors", VERSION, [x for fmt in FORMATS.values() for x in _of_format(fmt)])


def file_text(kind: str, version: int, lines: list[str]) -> str:
    """Joins the lines under a first one with the version and their count, so that a cut file shows."""
    return "".join(f"{line}\n" for line in (f"{kind} {version} {len(lines)}", *lines))


def hex_floats(values: Iterable[float]) -> str:
    """Gives the float32 bits of each value, with one pattern for every NaN."""
    return ",".join(f"{_NAN if np.isnan(each) else F32.type(each).view(np.uint32):08x}" for each in values)


def decode_lines(fmt: Format | PowersOfTwo, count: int) -> Iterator[str]:
    """Yields the value of each of the format's first `count` codes."""
    for code, value in enumerate(fmt.values[:count]):
        yield f"decode {fmt.name} {code:02x} {hex_floats([value])} {'nan' if np.isnan(value) else 'exact'}"


def _of_format(fmt: Format) -> Iterator[str]:
    yield from decode_lines(fmt, 256)
    inputs = encoder_inputs(fmt)
    values = np.array(list(inputs), np.uint32).view(F32)
    for action, saturate in (("encode", False), ("encode-saturating", True)):
        codes = encode(values, fmt.name, saturate)
        for (bits, kind), code in zip(inputs.items(), codes, strict=True):
            yield f"{action} {fmt.name} {bits:08x} {code:02x} {'nan' if np.isnan(fmt.values[code]) else kind}"


def encoder_inputs(fmt: Format) -> dict[int, str]:
    """Gives the float32 bits of an encoder's inputs, each with the kind of case that it is."""
    exact = fmt.magnitudes.astype(F32)  # the last is one step past the largest
    ties = ((exact[:-1] + exact[1:]) / 2).view(np.uint32).tolist()
    kinds = dict.fromkeys(_SPECIALS, "special")
    kinds |= {tie + sign * step: "near-tie" for tie in ties for step in _STEPS for sign in (-1, 1)}
    kinds |= dict.fromkeys(ties, "tie") | dict.fromkeys(exact[:-1].view(np.uint32).tolist(), "exact")
    kinds |= dict.fromkeys(
        (exact[-1] * np.array([1, 1.5, 2, 1024], F32)).view(np.uint32).tolist(), "overflow"
    )
    return {bits | sign: kind for sign in (0, _SIGN) for bits, kind in sorted(kinds.items())}

"""Golden vectors for the FP8 codecs, as lines that `scanf` can read."""

from collections.abc import Iterator

import numpy as np

from kernelproof.oracles._codec import decode, encode
from kernelproof.oracles._formats import F32, FORMATS, Format

VERSION = 1
_SIGN = 1 << 31
# As float32 bits: subnormal, least normal, largest, infinity, and NaNs that are quiet, signalling and full.
_SPECIALS = (1, 0x7FFFFF, 0x800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000, 0x7F800001, 0x7FFFFFFF)
_STEPS = (1, 1 << 13, 1 << 16)  # one ulp of float32, of float16 and of bfloat16


def vectors() -> str:
    """Gives the file's text. Its first line has the version and a count, so that a cut file shows."""
    lines = [line for fmt in FORMATS.values() for line in _of_format(fmt)]
    return "".join(f"{line}\n" for line in (f"kernelproof-vectors {VERSION} {len(lines)}", *lines))


def _of_format(fmt: Format) -> Iterator[str]:
    for code, value in enumerate(decode(np.arange(256, dtype=np.uint8), fmt.name)):
        bits, kind = (0x7FC00000, "nan") if np.isnan(value) else (int(value.view(np.uint32)), "exact")
        yield f"decode {fmt.name} {code:02x} {bits:08x} {kind}"
    inputs = encoder_inputs(fmt)
    values = np.array(list(inputs), np.uint32).view(F32)
    for action, saturate in (("encode", False), ("encode-saturating", True)):
        codes = encode(values, fmt.name, saturate)
        for (bits, kind), code in zip(inputs.items(), codes, strict=True):
            yield f"{action} {fmt.name} {bits:08x} {code:02x} {'nan' if np.isnan(fmt.values[code]) else kind}"


def encoder_inputs(fmt: Format) -> dict[int, str]:
    """Gives Float32 bits, each with what it tries."""
    exact = fmt.magnitudes.astype(F32)  # the last is one step past the largest
    ties = ((exact[:-1] + exact[1:]) / 2).view(np.uint32).tolist()
    kinds = dict.fromkeys(_SPECIALS, "special")
    kinds |= {tie + sign * step: "near-tie" for tie in ties for step in _STEPS for sign in (-1, 1)}
    kinds |= dict.fromkeys(ties, "tie") | dict.fromkeys(exact[:-1].view(np.uint32).tolist(), "exact")
    kinds |= dict.fromkeys(
        (exact[-1] * np.array([1, 1.5, 2, 1024], F32)).view(np.uint32).tolist(), "overflow"
    )
    return {bits | sign: kind for sign in (0, _SIGN) for bits, kind in sorted(kinds.items())}

"""Golden vectors for the microscaling formats. An input or output may be several numbers, with commas."""

from collections.abc import Iterable, Iterator

import numpy as np

from kernelproof._vectors import decode_lines, encoder_inputs, file_text, hex_floats
from kernelproof.oracles._codec import encode_as
from kernelproof.oracles._formats import E2M1, E2M3, E3M2, E8M0, F32, Format
from kernelproof.oracles._layouts import SWIZZLES, Swizzle, offsets, pack
from kernelproof.oracles._microscaling import (
    MX_FORMATS,
    NVFP4,
    RULES,
    BlockFormat,
    dequantize,
    nvfp4_global_scale,
    quantize_mx,
    quantize_nvfp4,
    shared_scale,
)

VERSION = 1

_MATRICES = ((32, 3), (288, 11))  # of scales: part of a tile, and several with ragged last ones


def vectors() -> str:
    """Gives the text of the file of microscaling vectors."""
    lines = [*decode_lines(E8M0, 256)]
    for element in (E2M1, E2M3, E3M2):
        lines += [*decode_lines(element, 1 << element.bits), *_encoded(element)]
    for fmt in MX_FORMATS:
        lines += [*_shared_scales(fmt), *_mx_blocks(fmt)]
    lines += _nvfp4_blocks()
    for swizzle in SWIZZLES.values():
        lines += _offsets(swizzle)
    return file_text("kernelproof-mx-vectors", VERSION, lines)


def _encoded(element: Format) -> Iterator[str]:
    for bits, kind in encoder_inputs(element).items():
        value = np.array([bits], np.uint32).view(F32)
        if not np.isnan(value[0]):  # these formats have no NaN, and what it becomes is left open
            yield f"encode-saturating {element.name} {bits:08x} {_bytes(encode_as(value, element))} {kind}"


def _shared_scales(fmt: BlockFormat) -> Iterator[str]:
    """Yields each rule's scales at the steps of all rules, so that no two can be mistaken for each other."""
    steps = {rule.step(fmt.element) for rule in RULES.values()}
    amaxes = {0.0: "special", 2.0**-149: "special", 2.0**-126: "special", np.nan: "special"}
    for step in sorted(np.ldexp(step, exponent) for step in steps for exponent in (-100, 0, 3, 126)):
        for ulp in (1, 1 << 16):  # of float32 and of bfloat16
            near = np.array(int(F32.type(step).view(np.uint32)) + np.array([-ulp, ulp]), np.uint32)
            amaxes |= dict.fromkeys(near.view(F32).tolist(), "near-step")
        amaxes[step] = "step"
    for rule in RULES.values():
        scales = shared_scale(np.array(list(amaxes)), fmt.element, rule)
        for (amax, kind), scale in zip(amaxes.items(), scales, strict=True):
            yield f"scale-{rule.name} {fmt.name} {hex_floats([amax])} {scale:02x} {kind}"


def _mx_blocks(fmt: BlockFormat) -> Iterator[str]:
    tops = np.array([1, 1.25, 1.5, 1.625, 1.75, 1.8125, 1.96875]) * 2.0**fmt.element.emax
    x = _blocks(fmt, tops) * np.ldexp(1.0, 9 * np.arange(len(tops)) - 30)[:, None]
    for rule in RULES.values():
        for block, codes, scale in zip(x, *quantize_mx(x, fmt, rule), strict=True):
            yield f"quantize-{rule.name} {fmt.name} {hex_floats(block)} {_stored(codes, scale, fmt)} block"
    for codes, scale in zip(*quantize_mx(x, fmt, RULES["floor"]), strict=True):
        values = dequantize(codes, scale, fmt)
        yield f"dequantize {fmt.name} {_stored(codes, scale, fmt)} {hex_floats(values)} block"


def _nvfp4_blocks() -> Iterator[str]:
    """Yields NVFP4 blocks. Ties meet only scales that are powers of two, whose reciprocals are exact."""
    exact = _blocks(NVFP4, np.full(4, E2M1.max)) * np.array([[2.0**-6], [0.5], [4], [256]])
    rounded = _blocks(NVFP4, np.array([5.3125, 6.3125, 7.0625, 7.9375]))
    rounded[:, 1:] *= 1 + 2.0**-5 + 2.0**-7
    rounded[1, 1] = 5.1875  # its code is 6 under the rounded scale, and 4 under the scale before rounding
    for x, g in (
        (exact, 1.0),
        (exact / 1024, 2.0**-10),
        (rounded, 1.0),
        (rounded, nvfp4_global_scale(rounded)),
    ):
        for block, codes, scale in zip(x, *quantize_nvfp4(x, g), strict=True):
            stored = _stored(codes, scale, NVFP4)
            yield f"quantize nvfp4 {hex_floats([g, *block])} {stored} block"
            yield f"dequantize nvfp4 {stored} {hex_floats(dequantize(codes, scale, NVFP4))} block"


def _blocks(fmt: BlockFormat, tops: np.ndarray) -> np.ndarray:
    """Gives a block for each amax. Its other elements are smaller values and ties, of both signs."""
    exact = fmt.element.magnitudes
    pool = np.sort(np.concatenate([exact, (exact[:-1] + exact[1:]) / 2]))
    blocks = []
    for number, top in enumerate(tops):
        smaller = pool[pool < top]
        others = smaller[(17 * np.arange(fmt.size - 1) + 5 * number) % len(smaller)]
        blocks.append(np.append(top, others) * np.where((np.arange(fmt.size) + number) % 3, 1, -1))
    return np.array(blocks)


def _offsets(swizzle: Swizzle) -> Iterator[str]:
    for rows, columns in _MATRICES:
        for row, places in enumerate(offsets(swizzle, rows, columns)):
            wanted = ",".join(f"{each:x}" for each in places)
            yield f"offsets {swizzle.name} {rows:x},{columns:x},{row:x} {wanted} exact"


def _stored(codes: np.ndarray, scale: np.ndarray, fmt: BlockFormat) -> str:
    return _bytes([*scale, *pack(codes, fmt.element)])


def _bytes(values: Iterable[int]) -> str:
    return ",".join(f"{each:02x}" for each in values)

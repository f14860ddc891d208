"""The typed values of AMD's pseudocode, and the functions that it calls without defining them."""

import math
import operator
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = {("f", 16): np.float16, ("f", 32): np.float32, ("f", 64): np.float64, ("bf", 16): ml_dtypes.bfloat16}


class Value(NamedTuple):
    kind: str  # u, i or b for an integer; f, bf or fp for a float
    width: int
    bits: int

    @property
    def is_float(self):
        return (self.kind, self.width) in FLOATS

    @property
    def number(self):
        if self.is_float:
            return float(np.array(self.bits, f"u{self.width // 8}").view(FLOATS[self.kind, self.width]))
        return self.bits - (self.bits >> self.width - 1 << self.width) if self.kind == "i" else self.bits

    def viewed(self, kind, width):
        """The suffix `.u32` and the like. Only between floats does it convert."""
        if self.is_float and (kind, width) in FLOATS:
            return self.converted(kind, width)
        return integer(self.bits, width, kind)

    def converted(self, kind, width):
        """The cast `32'U(…)` and the like. An integer gives a float its bits."""
        if (kind, width) == (self.kind, self.width):
            return self
        if not self.is_float or (kind, width) not in FLOATS:
            return integer(self.bits if self.is_float else self.number, width, kind)
        result = real(self.number, width, kind)
        if self.is_signalling and width > self.width:  # the pseudocode widens a NaN to ask for its kind
            return result._replace(bits=result.bits & ~result.quiet_bit | 1)
        return result

    @property
    def quiet_bit(self):
        return 1 << ml_dtypes.finfo(FLOATS[self.kind, self.width]).nmant - 1

    @property
    def is_signalling(self):
        return math.isnan(self.number) and not self.bits & self.quiet_bit


def integer(number, width=32, kind="u"):
    return Value(kind, width, int(number) & (1 << width) - 1)


def real(number, width=32, kind="f"):
    return Value(kind, width, int(np.array(number, float).astype(FLOATS[kind, width]).view(f"u{width // 8}")))


def truth(condition):
    return Value("u", 1, int(bool(condition)))


_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<>": lambda a, b: a < b or a > b,
}
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}


def binary(symbol, a, b):
    if symbol in _COMPARISONS:
        return truth(_COMPARISONS[symbol](a.number, b.number))
    if symbol in ("<<", ">>"):
        return integer(a.number << b.bits if symbol == "<<" else a.number >> b.bits, a.width, a.kind)
    if a.is_float or b.is_float:
        # A float64 result, rounded again, is the correctly rounded one of any narrower type.
        function = {"/": np.divide, "**": np.power}.get(symbol) or _ARITHMETIC[symbol]
        widest = max((each for each in (a, b) if each.is_float), key=lambda each: each.width)
        return real(function(np.float64(a.number), b.number), widest.width, widest.kind)
    kind = "i" if a.kind == b.kind == "i" else "u"
    return integer(_ARITHMETIC[symbol](a.number, b.number), max(a.width, b.width), kind)


def negated(a):
    return a._replace(bits=a.bits ^ 1 << a.width - 1) if a.is_float else integer(-a.number, a.width, a.kind)


def rounded(exact, width):
    """The float nearest to a fraction, with ties to even, in one rounding."""
    info = np.finfo(FLOATS["f", width])
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = abs(round(exact / step)) * step
    size = math.inf if size > Fraction(float(info.max)) else float(size)
    return real(-size if exact < 0 else size, width)


def fma(a, b, c, width=None, power=0):
    x, y, z, width = a.number, b.number, c.number, width or a.width
    if not (math.isfinite(x) and math.isfinite(y)):
        return real(x * y + z, width)
    if not math.isfinite(z):
        return real(z, width)
    exact = (Fraction(x) * Fraction(y) + Fraction(z)) * Fraction(2) ** power
    return rounded(exact, width) if exact else real(x * y + z, width)


def _exponent(a):
    info = ml_dtypes.finfo(FLOATS[a.kind, a.width])
    return integer(a.bits >> info.nmant & (1 << info.nexp) - 1, 32, "i")


def _sign_extended(a, width):
    width = min(width.bits, a.width)
    return integer(integer(a.bits, width, "i").number if width else 0, a.width, "i")


def _through(function):
    return lambda *values: real(function(*(np.float64(each.number) for each in values)), values[0].width)


def _saturated(kind, width):
    """The manual says that a conversion to an integer truncates, saturates, and takes NaN to zero."""
    low = -(1 << width - 1) if kind == "i" else 0
    high = low + (1 << width) - 1
    return lambda a: integer(0 if math.isnan(a.number) else min(max(a.number, low), high), width, kind)


def _extreme(pick):
    """IEEE 754-2019's minimum or maximum: NaN wins, and -0 is below +0."""

    def function(*values):
        nans = [each for each in values if math.isnan(each.number)]
        return nans[0] if nans else pick(values, key=lambda each: (each.number, -each.bits))

    return function


def _half_toward_zero(a):
    nearest = real(a.number, 16)
    return nearest._replace(bits=nearest.bits - (abs(nearest.number) > abs(a.number)))


FUNCTIONS = {
    "below_one": lambda a: a._replace(bits=a.bits - (a.number == 1)),
    "frexp_exponent": lambda a: integer(math.frexp(a.number)[1], 32, "i"),
    "half_fma": lambda a, b, c: fma(a, b, c, 16),
    "half_toward_zero": _half_toward_zero,
    "abs": lambda a: integer(a.bits & ~(1 << a.width - 1), a.width, a.kind),
    "cvtToQuietNAN": lambda a: a._replace(bits=a.bits | a.quiet_bit),
    "exponent": _exponent,
    "fma": fma,
    "isEven": lambda a: truth(a.number % 2 == 0),
    "isNAN": lambda a: truth(math.isnan(a.number)),
    "isQuietNAN": lambda a: truth(math.isnan(a.number) and not a.is_signalling),
    "isSignalNAN": lambda a: truth(a.is_signalling),
    "ldexp": lambda a, n: real(np.ldexp(a.number, min(max(n.number, -5000), 5000)), a.width),
    "mantissa": _through(lambda x: np.frexp(x)[0]),
    "fract": _through(lambda x: x - np.floor(x)),
    "pow": _through(np.power),
    "s_ff1_i32_b64": lambda a: integer((a.bits & -a.bits).bit_length() - 1, 32, "i"),
    "sign": lambda a: truth(a.bits >> a.width - 1),
    "signext": lambda a: integer(a.number, 128, "i"),
    "signext_from_bit": _sign_extended,
}
FUNCTIONS |= {
    name: _through(getattr(np, name)) for name in ("cos", "floor", "log2", "rint", "sin", "sqrt", "trunc")
}
for _name, _pick in (("minimum", min), ("maximum", max)):
    FUNCTIONS |= dict.fromkeys((f"v_{_name}_f32", f"v_{_name}3_f16"), _extreme(_pick))
for _source in ("f16", "bf16", "f32", "f64", "i4", "u4", "i8", "u8", "i16", "u16", "i32", "u32"):
    for _kind, _width in FLOATS:
        FUNCTIONS[f"{_source}_to_{_kind}{_width}"] = lambda a, k=_kind, w=_width: real(a.number, w, k)
    for _kind, _width in (("u", 8), ("i", 16), ("u", 16), ("i", 32), ("u", 32)):
        FUNCTIONS[f"{_source}_to_{_kind}{_width}"] = _saturated(_kind, _width)


@cache
def narrow_functions(architecture):
    """The conversions of FP8, FP6 and FP4 as ml_dtypes has them, and their types. On gfx942 FP8 is FNUZ."""
    is_ocp = architecture == "gfx950"
    formats = {
        "fp8": ml_dtypes.float8_e4m3fn if is_ocp else ml_dtypes.float8_e4m3fnuz,
        "bf8": ml_dtypes.float8_e5m2 if is_ocp else ml_dtypes.float8_e5m2fnuz,
        "fp6": ml_dtypes.float6_e2m3fn,
        "bf6": ml_dtypes.float6_e3m2fn,
        "fp4": ml_dtypes.float4_e2m1fn,
    }
    functions, unscaled = dict(formats), integer(127)
    for name, dtype in formats.items():

        def encode(a, scale=unscaled, dtype=dtype):
            code = np.array(a.number * 2.0 ** (127 - scale.bits)).astype(dtype).view(np.uint8)
            return integer(code, ml_dtypes.finfo(dtype).bits)

        for kind, width in FLOATS:

            def decode(a, scale=unscaled, dtype=dtype, kind=kind, width=width):
                return real(float(np.uint8(a.bits).view(dtype)) * 2.0 ** (scale.bits - 127), width, kind)

            for suffix in ("", "_scale"):
                functions[f"{kind}{width}_to_{name}{suffix}"] = encode
                functions[f"{name}_to_{kind}{width}{suffix}"] = decode
    return functions

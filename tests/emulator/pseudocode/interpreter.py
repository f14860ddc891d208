"""Runs AMD's pseudocode, as tinygrad's wheel carries it, for one lane or one wave.

It shares nothing with the emulator. Where the text contradicts the manual's own prose, `ERRATA` mends it.
"""

import math
import re
from functools import cache

import numpy as np
from emulator.pseudocode.syntax import parse
from emulator.pseudocode.values import FUNCTIONS, Value, binary, integer, negated, real, truth
from tinygrad.runtime.autogen.amd.cdna.str_pcode import PCODE

TEXTS = {re.sub(r"_e(32|64)$", "", opcode.name.lower()): text for opcode, text in PCODE.items()}
TEXTS |= {name.replace("v_mad_mix", "v_fma_mix"): text for name, text in TEXTS.items()}  # as LLVM names them
# Each row has a pattern of names, a pattern of text and its replacement.
ERRATA = [
    # These compare with a signed zero, and mean its bits.
    (
        r"v_(min|max)_f",
        r"\((?:64'F\()?(S\d\.f\d+)\)? == ([+-])0\.0\)",
        r"(\1 == 0.0 && sign(\1) == (\g<2>1 < 0))",
    ),
    # The product or sum is not rounded on the way.
    (r"v_ldexp", r"(S0\.f\d+) \* .*(S1\.i\d+).*", r"ldexp(\1, \2)"),
    (r"v_rsq_f(16|32)", r"sqrt\((S0\.f\d+)\)", r"sqrt(64'F(\1))"),
    (r"v_(sin|cos)", r"\d+'F\(PI \* 2\.0\)", "(PI * 2.0)"),
    (r"v_rndne", r"(?s)D0\.(f\d+).*", r"D0.\1 = rint(S0.\1)"),
    (r"v_fma_mix", r"in\[0\] \* in\[1\] \+ in\[2\]", "fma(in[0], in[1], in[2])"),
    # An MI350X rounds the exact sum to a half, and not by way of a float.
    (r"v_fma_mix(lo|hi)", r"f32_to_f16\(fma", "(half_fma"),
    # The prose keeps a fraction below 1, and takes an exponent as C's frexp does.
    (r"v_fract", r"(S0\.f\d+) \+ .*", r"below_one(\1 + -floor(\1))"),
    (r"v_frexp_exp", r"exponent(\(S0\.f\d+\)) - \d+ \+ 1", r"frexp_exponent\1"),
    # These are slips of the pen, or a change of mode.
    (r"v_cvt_pkrtz", r"ROUND_TOWARD_ZERO", "ROUND_MODE"),
    (r"v_cvt_pkrtz", r"f32_to_f16", "half_toward_zero"),
    (r"v_bitop3", r"\nD\.", r"\nD0."),
]
_CONSTANTS = {"INF": real(math.inf, 64), "NAN": real(math.nan, 64), "PI": real(math.pi, 64)}
_CONSTANTS |= {"WAVE_MODE.IEEE": truth(True), "ROUND_MODE": integer(0), "ROUND_NEAREST_EVEN": integer(0)}


class Memory:
    """`MEM[address]` is the 128 bits that start there."""

    def __init__(self, content):
        self.content = bytearray(content)

    def __getitem__(self, address):
        return Value("b", 128, int.from_bytes(self.content[address : address + 16], "little"))

    def __setitem__(self, address, value):
        self.content[address : address + value.width // 8] = value.bits.to_bytes(value.width // 8, "little")


@cache
def program(name):
    text = TEXTS[name]
    for names, pattern, replacement in ERRATA:
        text = re.sub(pattern, replacement, text) if re.match(names, name) else text
    return parse(text)


class Scope:
    """Variables by name. An array is a list, and a function that is not built in is a variable too."""

    def __init__(self, variables):
        self.variables = _CONSTANTS | variables

    def run(self, statements):
        """Returns the value of a `return`, the string "break", or None."""
        for kind, *parts in statements:
            if (outcome := getattr(self, f"_{kind}")(*parts)) is not None:
                return outcome
        return None

    def evaluate(self, node):
        return getattr(self, f"_{node[0]}")(*node[1:])

    def _if(self, condition, taken, otherwise):
        return self.run(taken if self.evaluate(condition).bits else otherwise)

    def _for(self, name, first, last, body):
        for i in range(self.evaluate(first).bits, self.evaluate(last).bits + 1):
            self.variables[name] = integer(i, 32, "i")
            if self.run(body) == "break":
                break

    def _break(self):
        return "break"

    def _return(self, node):
        return self.evaluate(node)

    def _declare(self, name, kind, count):
        zero = Value(*kind, 0)
        self.variables.setdefault(name, [zero] * count if count else zero)

    def _assign(self, *nodes):
        for target in nodes[:-1]:
            self._store(target, self.evaluate(nodes[-1]))

    def _store(self, target, value):
        kind, base, *rest = target
        if kind == "name":
            self.variables[base] = value
        elif kind == "join":
            for part in reversed(base):
                self._store(part, value)
                value = integer(value.bits >> self.evaluate(part).width, value.width)
        elif kind == "view":
            value = value.converted(*rest)
            if base[0] == "name" and base[1] not in self.variables:
                self._store(base, value)
            else:
                self._store_bits(base, value.width - 1, 0, value)
        elif kind == "index" and not isinstance(array := self._old(base), Value):
            array[self.evaluate(rest[0]).bits] = value
        else:
            self._store_bits(base, self.evaluate(rest[0]).bits, self.evaluate(rest[-1]).bits, value)

    def _store_bits(self, target, high, low, value):
        old, mask = self._old(target), (1 << high + 1) - (1 << low)
        bits = old.bits & ~mask | value.bits << low & mask
        self._store(target, Value("b", max(old.width, high + 1), bits))

    def _old(self, node):
        """A variable may be written in parts before it has a value."""
        root = node
        while root[0] != "name":
            root = root[1]
        return self.evaluate(node) if root[1] in self.variables else integer(0, 1)

    def _value(self, value):
        return value

    def _name(self, name):
        return self.variables[name]

    def _view(self, node, kind, width):
        return self.evaluate(node).viewed(kind, width)

    def _cast(self, node, kind, width):
        return self.evaluate(node).converted(kind, width)

    def _index(self, node, index):
        base, at = self.evaluate(node), self.evaluate(index).bits
        return truth(base.bits >> at & 1) if isinstance(base, Value) else base[at]

    def _slice(self, node, high, low):
        bits, high, low = (self.evaluate(each).bits for each in (node, high, low))
        if high < low:
            return integer(int(f"{bits >> high:0128b}"[: high - low - 2 : -1], 2), low - high + 1)
        return integer(bits >> low, high - low + 1)

    def _join(self, nodes):
        bits = width = 0
        for part in map(self.evaluate, nodes):
            bits, width = bits << part.width | part.bits, width + part.width
        return Value("b", width, bits)

    def _select(self, condition, taken, otherwise):
        return self.evaluate(taken if self.evaluate(condition).bits else otherwise)

    def _unary(self, symbol, node):
        a = self.evaluate(node)
        if symbol == "~":
            return integer(~a.bits, a.width, a.kind)
        return truth(not a.bits) if symbol == "!" else negated(a) if symbol == "-" else a

    def _binary(self, symbol, left, right):
        a = self.evaluate(left)
        if symbol in ("&&", "||"):
            return a if bool(a.bits) == (symbol == "||") else self.evaluate(right)
        if right[:2] == ("view", ("name", "DENORM")):
            return truth(0 < abs(a.number) < np.finfo(f"f{a.width // 8}").smallest_normal)
        return binary(symbol, a, self.evaluate(right))

    def _lambda(self, names, body):
        return lambda *values: Scope(self.variables | dict(zip(names, values, strict=True))).run(body)

    def _call(self, name, nodes):
        values = [self.evaluate(node) for node in nodes]
        if function := self.variables.get(name) or FUNCTIONS.get(name):
            return function(*values)
        # Another instruction, on operands of its own type.
        scope = Scope({f"S{i}": value for i, value in enumerate(values)} | {"D0": values[0]})
        scope.run(program(name))
        return scope.variables["D0"].viewed(values[0].kind, values[0].width)

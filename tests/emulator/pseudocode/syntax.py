"""A parser of the pseudocode in AMD's CDNA4 manual. A node is a tuple that starts with its kind."""

import re
from functools import cache

from emulator.pseudocode.values import integer, real

_TOKEN = re.compile(
    r"\d+'(?:BF|[UIBF])\b"  # the type of a cast or a declaration
    r"|(?:\d+')?(?:0x[\da-f]+|\d+\.\d+|\d+)(?:ULL|LL|U|F)?"
    r"|\w+|\*\*|<<|>>|<>|&&|\|\||\+:|[-+*<>=!&|^]=|\S"
)
_LEVELS = ["||", "&&", "|", "^", "&", "== != <>", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_ENDS = ("elsif", "else", "endif", "endfor", ")", "")


@cache
def parse(text):
    parser = _Parser([*_TOKEN.findall(re.sub(r"//.*", "", text)), ""])
    statements = parser.block()
    parser.expect("")
    return statements


def _literal(token):
    width, digits, suffix = re.fullmatch(r"(?:(\d+)')?(.+?)(ULL|LL|U|F)?", token).groups("")
    if "." in digits:
        return real(float(digits), int(width or (32 if suffix else 64)))
    return integer(
        int(digits, 0), int(width or (64 if "LL" in suffix else 32)), "u" if "U" in suffix else "i"
    )


def _type(token):
    width, kind = token.split("'")
    return kind.lower(), int(width)


class _Parser:
    def __init__(self, tokens):
        self._tokens = tokens[::-1]

    def accept(self, token):
        return self._tokens[-1] == token and self._tokens.pop() == token

    def expect(self, token, result=None):
        if not self.accept(token):
            raise SyntaxError(f"expected {token!r}, not {self._tokens[-1]!r}")
        return result

    def block(self):
        statements = []
        while self._tokens[-1] not in _ENDS:
            statements.append(self.statement())
            self.accept(";")
        return statements

    def statement(self):
        if self.accept("if"):
            return self.branches()
        if self.accept("for"):
            name = self.expect("in", self._tokens.pop())
            first, last = self.expect(":", self.expression()), self.expect("do", self.expression())
            return "for", name, first, last, self.expect("endfor", self.block())
        if self.accept("declare"):
            name, kind = self.expect(":", self._tokens.pop()), _type(self._tokens.pop())
            return "declare", name, kind, self.accept("[") and self.expect("]", int(self._tokens.pop()))
        if self.accept("break"):
            return ("break",)
        if self.accept("return"):
            return "return", self.expression()
        target = self.expression()
        if self._tokens[-1] in ("+=", "-=", "*=", "&=", "|=", "^="):
            return "assign", target, ("binary", self._tokens.pop()[0], target, self.expression())
        nodes = [target]
        while self.accept("="):
            nodes.append(self.expression())
        return ("assign", *nodes) if nodes[1:] else ("return", target)

    def branches(self):
        condition, taken = self.expect("then", self.expression()), self.block()
        if self.accept("elsif"):
            return "if", condition, taken, [self.branches()]
        return "if", condition, taken, self.expect("endif", self.block() if self.accept("else") else [])

    def expression(self):
        node = self.operation(0)
        if self.accept("?"):
            return "select", node, self.expect(":", self.expression()), self.expression()
        return node

    def operation(self, level):
        node = self.operand()
        while _PRECEDENCE.get(self._tokens[-1], -1) >= level:
            symbol = self._tokens.pop()
            node = "binary", symbol, node, self.operation(_PRECEDENCE[symbol] + 1)
        return node

    def operand(self):
        if self._tokens[-1] in ("-", "+", "~", "!"):
            return "unary", self._tokens.pop(), self.operand()
        node = self.atom()
        while self._tokens[-1] in (".", "["):
            node = self.member(node) if self._tokens.pop() == "." else self.expect("]", self.subscript(node))
        return node

    def member(self, node):
        name = self._tokens.pop()
        if match := re.fullmatch(r"(u|i|b|f|bf|fp)(\d+)", name):
            return "view", node, match[1], int(match[2])
        return "name", f"{node[1]}.{name}"

    def subscript(self, node):
        # `D0.u32[63 : 32]` means bits of D0 itself.
        node, first = node[1] if node[0] == "view" else node, self.expression()
        if self.accept(":"):
            return "slice", node, first, self.expression()
        if self.accept("+:"):
            last = ("binary", "+", first, ("binary", "-", self.expression(), ("value", integer(1))))
            return "slice", node, last, first
        return "index", node, first

    def atom(self):
        token = self._tokens.pop()
        if token == "(":
            return self.expect(")", self.expression())
        if token == "{":
            return "join", self.items("}")
        if token == "lambda":
            names = [name for _, name in self.expect("(") or self.items(")")]
            return "lambda", names, self.expect(")", self.expect("(") or self.block())
        if re.fullmatch(r"\d+'[A-Z]+", token):
            return "cast", self.operand_in_brackets(), *_type(token)
        if token[0].isdigit():
            return "value", _literal(token)
        return ("call", token, self.items(")")) if self.accept("(") else ("name", token)

    def operand_in_brackets(self):
        self.expect("(")
        return self.expect(")", self.expression())

    def items(self, end):
        nodes = [self.expression()]
        while self.accept(","):
            nodes.append(self.expression())
        return self.expect(end, nodes)

"""Small edits of a kernel's source, each of which should make it wrong."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .source_reach import Module, dotted

MULTIPLY, DIVIDE, MASK, CAST = "drop a multiply", "drop a divide", "drop a mask", "drop a cast"
CLAMP, BOUND = "drop a clamp", "move a bound"

# The kind of edit, and which operands may stand in for the whole. A method's receiver is operand 0.
_OPERATORS = {
    ast.Mult: (MULTIPLY, (0, 1)),
    ast.Div: (DIVIDE, (0,)),
    ast.FloorDiv: (DIVIDE, (0,)),
    ast.BitAnd: (MASK, (0, 1)),
}
_CALLS = {
    name: (kind, kept)
    for kind, kept, names in (
        (MULTIPLY, (0, 1), "mul multiply mul_rn"),
        (DIVIDE, (0,), "div divide true_divide floor_divide div_rn fdiv"),
        (MASK, (0,), "masked_fill tril triu"),
        (MASK, (0, 1), "logical_and bitwise_and"),
        (MASK, (1, 2), "where"),
        (CAST, (0,), "to type type_as astype cast double float half bfloat16 long int"),
        (CLAMP, (0,), "clamp clamp_min clamp_max clip"),
        (CLAMP, (0, 1), "minimum maximum min max"),
    )
    for name in names.split()
}
_MASK_POSITIONS = {"load": 1, "store": 2, "atomic_add": 2, "atomic_max": 2, "atomic_min": 2}
_COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}

_Replacement = tuple[str, ast.AST]  # a kind of edit, and what takes the node's place


@dataclass(frozen=True, eq=False)
class Edit:
    module: Module
    kind: str
    node: ast.expr | ast.stmt
    replacement: ast.AST
    lines: range  # of its statement
    decorated: bool  # its function is, and so may be compiled rather than run by Python

    @property
    def before(self) -> str:
        return ast.unparse(self.node)

    @property
    def after(self) -> str:
        return ast.unparse(self.replacement)

    def text(self) -> str:
        """Gives the whole module with this one edit."""
        return ast.unparse(_replaced(self.module.tree, self.node, self.replacement)) + "\n"


def find_edits(modules: list[Module]) -> Iterator[Edit]:
    for module in modules:
        imported = {local for local, _, _ in module.imports()}
        for function in sorted(module.functions, key=lambda function: function.lineno):
            for node, statement, decorated in _nodes(function, function, False):
                lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
                for kind, replacement in _replacements(node, imported):
                    yield Edit(module, kind, node, replacement, lines, decorated)


def _nodes(node: Any, statement: Any, decorated: bool) -> Iterator[tuple[Any, Any, bool]]:
    """Yields every node but the checks of arguments, which have nothing to refuse in a contract's cases."""
    guard = isinstance(node, ast.If) and not node.orelse and isinstance(node.body[-1], ast.Raise)
    if guard or isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr):
        return
    statement = node if isinstance(node, ast.stmt) else statement
    yield node, statement, decorated
    is_function = isinstance(node, ast.FunctionDef)
    for child in node.body if is_function else ast.iter_child_nodes(node):
        yield from _nodes(child, statement, decorated or (is_function and bool(node.decorator_list)))


def _replacements(node: ast.AST, imported: set[str]) -> Iterator[_Replacement]:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        kind, kept = _OPERATORS[type(node.op)]
        yield from ((kind, operand) for operand in _kept_operands([node.left, node.right], kept))
    elif isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
        yield _OPERATORS[type(node.op)][0], ast.Pass()
    elif isinstance(node, ast.Compare):
        for i, operator in enumerate(node.ops):
            if other := _COMPARISONS.get(type(operator)):
                ops = [*node.ops[:i], other(), *node.ops[i + 1 :]]
                yield BOUND, ast.Compare(node.left, ops, node.comparators)
    elif isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        ends = [end for part in parts if isinstance(part, ast.Slice) for end in (part.lower, part.upper)]
        yield from _moved(node, [end for end in ends if end])
    elif isinstance(node, ast.Call) and not any(isinstance(each, ast.Starred) for each in node.args):
        name = node.func.attr if isinstance(node.func, ast.Attribute) else "".join(dotted(node.func))
        if name in ("range", "static_range", "slice"):
            yield from _moved(node, node.args[:2])
        yield from _without_mask(node, _MASK_POSITIONS.get(name))
        yield from _without_call(node, name, imported)


def _without_mask(call: ast.Call, position: int | None) -> Iterator[_Replacement]:
    if any(each.arg == "mask" for each in call.keywords) or len(call.args[:position]) < len(call.args):
        keywords = [each for each in call.keywords if each.arg not in ("mask", "other")]
        yield MASK, ast.Call(call.func, call.args[:position], keywords)


def _without_call(call: ast.Call, name: str, imported: set[str]) -> Iterator[_Replacement]:
    if name.removesuffix("_") not in _CALLS:
        return
    kind, kept = _CALLS[name.removesuffix("_")]
    operands = list(call.args)
    if isinstance(call.func, ast.Attribute) and not imported.intersection(dotted(call.func)[:1]):
        operands.insert(0, call.func.value)
        kept = (0, 2) if name == "where" else (0,)
    if name in ("min", "max") and not (isinstance(call.func, ast.Name) and len(operands) == 2):
        return  # a reduction
    if kind == CAST and (isinstance(call.func, ast.Name) or _only_moves(call)):
        return
    out = next((each.value for each in call.keywords if each.arg == "out"), None)
    for operand in _kept_operands(operands, kept):
        yield kind, ast.Call(ast.Attribute(out, "copy_"), [operand], []) if out else operand


def _only_moves(call: ast.Call) -> bool:
    texts = [ast.unparse(each) for each in (*call.args, *call.keywords)]
    return bool(texts) and all("device" in text or text.startswith(("'c", "non_blocking")) for text in texts)


def _kept_operands(operands: list[ast.expr], kept: tuple[int, ...]) -> list[ast.expr]:
    """Gives the operands that may replace an operation. A constant is no subtle fault, so it comes last."""
    chosen = [operands[i] for i in kept if i < len(operands)]
    varying = [each for each in chosen if any(isinstance(part, ast.Name) for part in ast.walk(each))]
    return varying or chosen[:1]


def _moved(node: ast.AST, ends: list[ast.expr]) -> Iterator[_Replacement]:
    for end in ends:
        for step in (ast.Add(), ast.Sub()):
            yield BOUND, _replaced(node, end, ast.BinOp(end, step, ast.Constant(1)))


def _replaced(tree: ast.AST, node: ast.AST, replacement: ast.AST) -> ast.AST:
    return copy.deepcopy(tree, {id(node): replacement})  # the memo says that `node` is copied already

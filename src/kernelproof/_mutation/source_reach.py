"""The functions that a kernel reaches, in its file and in the modules beside it. Nothing is imported."""

import ast
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._execution.names import is_program
from kernelproof._execution.user_kernels import package_of, search_folders, split

FunctionNode = ast.FunctionDef | ast.Lambda
Names = tuple[str, ...]  # a dotted name


@dataclass
class Module:
    path: Path
    tree: ast.Module
    functions: list[FunctionNode] = field(default_factory=list)  # those that the kernel reaches

    def imports(self) -> Iterator[tuple[str, int, Names]]:
        """Yields for each imported name what it is called here, its leading dots, and its full name."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    names = tuple(alias.name.split("."))
                    yield (alias.asname, 0, names) if alias.asname else (names[0], 0, names[:1])
            elif isinstance(node, ast.ImportFrom):
                package = node.module.split(".") if node.module else []
                for alias in node.names:
                    yield alias.asname or alias.name, node.level, (*package, alias.name)


def reach(kernel: str) -> list[Module]:
    if is_program(kernel):
        raise InputError(
            f"kernel {kernel} is a program, and only Python source can be edited; "
            "`kernelproof mutate CONTRACT` shows which faults its contract catches"
        )
    place, function = split(kernel)
    if not place:
        raise InputError(f"kernel {kernel}: name the source to edit, as FILE.py:FUNCTION or MODULE:FUNCTION")
    path: Path | None = Path(place).expanduser().absolute()
    search = [*search_folders(), *sys.path]
    if path and place.endswith(".py"):
        search = [str(package_of(path)[0]), *search, str(path.parent)]
    else:
        path, rest = _locate(tuple(place.split(".")), search, absolute=True)
        path = None if rest else path
    if path is None or not path.is_file():
        raise InputError(f"kernel {kernel}: there is no Python source for {place}")
    walk = _Walk(path.resolve().parent, search)
    walk.follow(path.resolve(), tuple(function.split(".")))
    return sorted(walk.modules.values(), key=lambda module: module.path)


def dotted(node: ast.AST) -> Names:
    """Gives the parts of a name or of a chain of its attributes, and none for any other node."""
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


@dataclass
class _Walk:
    folder: Path
    search: list[str]
    modules: dict[Path, Module] = field(default_factory=dict)
    _seen: set[tuple[Path, Names]] = field(default_factory=set)

    def follow(self, path: Path, names: Names) -> None:
        if (path, names) in self._seen:
            return
        self._seen.add((path, names))
        if path not in self.modules:
            self.modules[path] = Module(path, _parse(path))
        module = self.modules[path]
        for definition in _definitions(module.tree, names[0]):
            module.functions += [each for each in _functions(definition) if each not in module.functions]
            for used in filter(None, map(dotted, ast.walk(definition))):
                self.follow(path, used)
        for local, level, target in module.imports():
            if local in (names[0], "*"):
                full = target[:-1] + names if local == "*" else target + names[1:]
                self._follow_import(path.parents[level - 1] if level else None, full)

    def _follow_import(self, package: Path | None, names: Names) -> None:
        path, rest = _locate(names, [str(package)] if package else self.search, absolute=not package)
        if package and rest == names:
            path = package / "__init__.py"
        if path and rest and path.is_file() and self._is_beside(path.resolve()):
            self.follow(path.resolve(), rest)

    def _is_beside(self, path: Path) -> bool:
        """Says whether a file is in the kernel's folder, and not in a virtual environment there."""
        return path.is_relative_to(self.folder) and "-packages" not in str(path.relative_to(self.folder))


def _locate(names: Names, search: list[str], absolute: bool) -> tuple[Path | None, Names]:
    """Gives the source of the longest prefix that is a module, and the names after that prefix."""
    path = None
    for i, name in enumerate(names):
        spec = PathFinder.find_spec(name, search) if name else None
        if spec is None and absolute and i == 0 and name.isidentifier() and name != "__main__":
            spec = find_spec(name)  # an editable install may have a finder of its own
        if spec is None:
            return path, names[i:]
        path = Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
        if spec.origin is None:  # a namespace package, whose own list of folders needs it imported
            search = [os.path.join(folder, name) for folder in search]
        else:
            search = list(spec.submodule_search_locations or ())
    return path, ()


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _definitions(scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """Yields the module's statements that define the name or store something in it."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(dotted(part) == (name,) for target in targets for part in ast.walk(target)):
                yield node
        else:
            yield from _definitions(node, name)


def _functions(node: ast.AST) -> Iterator[FunctionNode]:
    if isinstance(node, FunctionNode):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _functions(child)

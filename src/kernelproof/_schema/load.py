"""From a built-in name or a file to a contract, through `extends`."""

import hashlib
import json
import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import kernelproof
from kernelproof._errors import InputError, suggestion
from kernelproof._model.contract import Contract
from kernelproof.kernels._registry import BUILTINS
from kernelproof.operations import OPERATIONS
from kernelproof.operations._operation import Numerics, Operation, Shape
from kernelproof.operations._sweep import dimensions
from kernelproof.oracles._envelope import ACCUMULATORS, Accumulator
from kernelproof.oracles._formats import FORMATS

from .calibration import find_measured
from .choices import every_choice, matching_choices, names_choices
from .contract_file import ContractFile
from .own_operations import OwnOperation, find_own, names_python_file, operations_in
from .toml_files import read_toml, validate

_FOLDER = (Path(kernelproof.__file__).parent / "contracts").resolve()
_SHAPE_KEYS = ("shapes", "probe_shapes", "interpreter_shapes", "large_shapes")
_MOST_ELEMENTS = 1 << 32
_MOST_TERMS = 1 << 42
_MOST_FILES = 64


class _Place(NamedTuple):
    """Where a contract's keys are written: at the top of a file, or in one of its variants."""

    path: Path
    variant: str = ""

    @property
    def name(self) -> str:
        return self.variant or self.path.stem

    @property
    def label(self) -> Path:
        return Path(f"{self.path}:{self.variant}") if self.variant else self.path


def builtin_names() -> list[str]:
    """Gives them in the order of the operations, each strict contract before its variants."""
    return list(_builtins())


def means_builtin(name: str, operations: Sequence[Path] = (), folder: Path = Path()) -> bool:
    """Says whether a user means a built-in contract. Their own operation or file of that name wins."""
    return name in _builtins() and name not in operations_in(operations) and not _is_contract(folder / name)


def _is_contract(path: Path) -> bool:
    """Tells a contract from another file of its name, such as a kernel's program."""
    try:
        keys = read_toml(path) if path.is_file() else {}
    except InputError:
        return False
    return keys.get("extends", path.name) != path.name or "operation" in keys


@cache
def _builtins() -> dict[str, _Place]:
    places = [
        _Place(path, each)
        for path in _FOLDER.glob("*.toml")
        for each in ("", *read_toml(path).get("variants", ()))
    ]
    places.sort(key=lambda place: ([not place.name.startswith(each) for each in OPERATIONS], place.name))
    return {place.name: place for place in places}


def load_contract(source: str, operations: Sequence[Path] = ()) -> Contract:
    """Loads a contract. `operations` are the Python files whose operations it may name."""
    if not names_choices(source) and (own := find_own(source, operations)):
        chain, name = {_Place(own.path): own.keys}, own.operation.name
    else:
        chain, own = _chain(_locate(source, Path(), ""), operations)
        name = next(iter(chain)).name
    merged = _Merged(next(iter(chain)).label)
    for place, content in reversed(chain.items()):
        merged.overlay(place.label, content)
    lineage = tuple(place.name for place in chain if place.path.parent == _FOLDER)
    return replace(_resolve(merged, source, lineage, own.operation if own else None), name=name)


def restore_contract(
    stated: dict[str, Any],
    lineage: tuple[str, ...],
    path: Path,
    own: Contract | None = None,
    needs_own: bool = False,
) -> Contract:
    """Rebuilds a contract from the `stated` keys that a file kept. `own` has a user's operation."""
    name = stated.get("operation")
    theirs = own.operation if own and own.is_own and own.operation.name == name else None
    if not theirs and (needs_own or name not in OPERATIONS):
        raise InputError(
            f"{path}: its operation {name!r} is not built in; name it with --operation FILE.py:NAME"
        )
    merged = _Merged(path)
    merged.overlay(path, stated)
    return _resolve(merged, str(path), lineage, theirs)


def amend_contract(contract: Contract, keys: dict[str, Any]) -> Contract:
    """Gives the contract under its own name, with these keys added or replaced."""
    amended = restore_contract(contract.stated | keys, contract.lineage, Path(contract.source), contract)
    return replace(amended, name=contract.name, source=contract.source, unasked=contract.unasked)


def _locate(source: str, folder: Path, context: str) -> _Place:
    if means_builtin(source, folder=folder):
        return _builtins()[source]
    if names_choices(source):
        if matching_choices(source) != [source]:
            raise InputError(f"{context}{source} is a pattern, and one contract is needed here")
        return _Place(_FOLDER / source)
    if names_python_file(source):
        raise InputError(
            f"{context}a contract imports no code: list the file under `operations` in the "
            "[tool.kernelproof] of pyproject.toml, and give the operation's name alone"
        )
    path = folder / os.path.expanduser(source)
    if source and os.path.exists(path):
        return _Place(path)
    file, _, variant = source.rpartition(":")
    if variant and os.path.isfile(its := folder / os.path.expanduser(file)):
        return _Place(its, variant)
    if path.suffix or len(Path(source).parts) > 1:
        raise InputError(f"{context}the contract file {repr(str(path))[1:-1]:.500} does not exist")
    raise InputError(f"{context}no contract is named {source!r}; {suggestion(source, builtin_names())}")


def _chain(
    place: _Place, operations: Sequence[Path]
) -> tuple[dict[_Place, dict[str, Any]], OwnOperation | None]:
    """Gives a contract's keys and its parents', nearest first, and the user's operation that they are for."""
    chain: dict[_Place, dict[str, Any]] = {}
    while True:
        path, (chain[place], siblings) = place.path, _read(place)
        file = validate(ContractFile, chain[place], place.label)
        parent, accumulator, child = file.extends, file.implementation.accumulator, place.label
        if isinstance(accumulator, str) and ":" in accumulator:
            chain[place]["implementation"]["accumulator"] = find_measured(accumulator, path)
        wanted = parent or file.operation or ""
        own = None if path.parent == _FOLDER else operations_in(operations).get(wanted)
        if place.variant and (parent is None or parent in siblings):
            place = _Place(path, parent or "")
        elif own or parent is None:
            return chain | ({_Place(own.path): own.keys} if own and parent else {}), own
        else:
            place = _locate(parent, path.parent, f"{child}: extends: ")
        if any(
            place.variant == each.variant and place.path.resolve() == each.path.resolve() for each in chain
        ):
            raise InputError(
                f"{child}: extends: a cycle: {' -> '.join(str(each.label) for each in (*chain, place))}"
            )
        if len(chain) == _MOST_FILES:
            raise InputError(
                f"{next(iter(chain)).label}: extends: a chain past the limit of {_MOST_FILES} files"
            )


def _read(place: _Place) -> tuple[dict[str, Any], list[str]]:
    """Gives the keys that are written at this place, and the names of its file's variants."""
    if place.path.parent == _FOLDER and names_choices(place.name):
        return deepcopy(every_choice()[place.name].keys), []
    content = read_toml(place.path)
    variants = validate(ContractFile, content, place.path).variants
    content.pop("variants", None)
    for name, keys in variants.items():
        if validate(ContractFile, keys, _Place(place.path, name).label).variants:
            raise InputError(f"{place.path}:{name}: variants: a variant has none, but another may extend it")
    if place.variant and place.variant not in variants:
        hint = suggestion(place.variant, variants) if variants else "it has none"
        raise InputError(f"{place.path} has no variant {place.variant!r}; {hint}")
    return variants.get(place.variant, content), list(variants)


@dataclass
class _Merged:
    """The keys in force, and the file that set each."""

    path: Path
    content: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)

    def overlay(self, path: Path, content: dict[str, Any]) -> None:
        inherited = self.content.get("operation")
        if inherited and content.get("operation", inherited) != inherited:
            raise InputError(
                f"{path}: operation: it extends a contract for {inherited}, and cannot change that"
            )
        if "shapes" in content:  # a contract that narrows its shapes is tried at no others
            if inherited in OPERATIONS and path.parent != _FOLDER:
                _check_kinds(
                    path, OPERATIONS[inherited].shape, self.content.get("shapes", []), content["shapes"]
                )
            for key in _SHAPE_KEYS:
                self.content.pop(key, None)
        # Only a contract with all of its parent's shapes requires all of its sizes.
        if {"shapes", "probe_shapes"} & set(content) and self.content.get("sweep") is True:
            del self.content["sweep"]
        for key, value in content.items():
            self.origins[key] = path
            if isinstance(value, dict) and isinstance(self.content.get(key, {}), dict):
                self.origins |= {f"{key}.{inner}": path for inner in value}
                value = self.content.get(key, {}) | value
            self.content[key] = value

    def refuse(self, key: str, cause: str) -> NoReturn:
        raise InputError(f"{self.origins.get(key, self.path)}: {key}: {cause}")

    def choose(self, key: str, value: str | None, choices: Any) -> None:
        if value is not None and value not in choices:
            hint = suggestion(value, choices) if choices else "this operation has none"
            self.refuse(key, f"{value!r} is unknown here; {hint}")


def _check_kinds(path: Path, model: type[Shape], inherited: list[dict], own: list[dict]) -> None:
    """Refuses shapes that would leave out, by saying nothing, what their parent contract is for."""
    for key in model.kinds:
        if inherited and all(key in each for each in inherited) and not any(key in each for each in own):
            raise InputError(
                f"{path}: shapes: every shape that it extends states `{key}`, and none of these does; "
                "state it, or extend a contract without it"
            )


def _resolve(merged: _Merged, source: str, lineage: tuple[str, ...], own: Operation | None) -> Contract:
    file = validate(ContractFile, merged.content, merged.path)
    if file.operation is None:
        merged.refuse("operation", "missing; name one, or a contract to extend")
    merged.choose("operation", file.operation, [own.name] if own else OPERATIONS)
    operation = own or OPERATIONS[file.operation]
    operation = operation.forms.get(file.variant or "", operation)
    operation = replace(
        operation, shape=operation.shapes_of_variants.get(file.variant or "", operation.shape)
    )
    if file.shapes is None:
        merged.refuse("shapes", "missing, so the contract checks nothing")
    shapes = {key: _shapes(merged, key, operation) for key in _SHAPE_KEYS}
    every_shape = [shape for each in shapes.values() for shape in each]
    numerics = _numerics(merged, file, operation)
    hashed = stated = file.model_dump(exclude={"extends", "summary", "kernels"}, exclude_defaults=True)
    tapes = [operation.formula.at(shape, numerics) for shape in every_shape]
    steps = [step for tape in tapes for step in tape.steps]
    sums = any(step.op in ("dot", "sum", "softmax", "attention") for step in steps)
    fp8 = any(step.is_fp8 for step in steps)
    probes = tuple(probe for probe in operation.probes if probe.applies(tapes[0]))
    takes_amax = bool(tapes[0].amaxes or tapes[0].block_scales)
    operation = replace(operation, sums=sums, fp8=fp8, takes_amax=takes_amax, probes=probes)
    operation = replace(operation, also_returns=len(tapes[0].outputs) > len(tapes[0].in_place) > 0)
    if own:
        hashed = stated | {"": repr([operation.formula.inputs(), steps, tapes[0].outputs])}
    _check_keys(merged, file, operation)
    for name in file.sweep if isinstance(file.sweep, dict) else ():
        own_shapes = shapes["shapes"]
        merged.choose("sweep", name, [d.name for d in dimensions(own_shapes[0], own_shapes, every_shape)])
    if not file.propagates_nan:
        operation = replace(operation, probes=tuple(each for each in operation.probes if not each.poisons))
    _check_limits(merged, file, every_shape)
    return Contract(
        name=merged.path.stem,
        source=source,
        lineage=lineage,
        stated=stated,
        digest=hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest(),
        summary=file.summary,
        kernels=tuple(dict.fromkeys(file.kernels)),
        operation=operation,
        is_own=bool(own),
        numerics=numerics,
        cases=file.cases,
        refuses=tuple(dict.fromkeys(file.refuses)),
        deterministic=file.deterministic,
        out_may_be=file.out_may_be,
        implementation=file.implementation,
        quantization=file.quantization,
        shapes=shapes["shapes"],
        probe_shapes=shapes["probe_shapes"],
        interpreter_shapes=shapes["interpreter_shapes"],
        large_shapes=shapes["large_shapes"],
    )


def _numerics(merged: _Merged, file: ContractFile, operation: Operation) -> Numerics:
    fmt, named = FORMATS[file.format or "e4m3"], file.implementation.accumulator or "float32"
    merged.choose("variant", file.variant, operation.variants)
    merged.choose("scale_rule", file.scale_rule, operation.formula.scale_rules)
    for key in ("largest", "ties"):
        if getattr(file, key) and key not in operation.formula.settings:
            merged.refuse(key, f"{operation.name} has no such setting")
    if file.largest and file.largest not in fmt.values:
        merged.refuse("largest", f"{file.largest:g} is no value of {fmt.name}, whose largest is {fmt.max:g}")
    if isinstance(named, str):
        merged.choose("implementation.accumulator", named, ACCUMULATORS)
        accumulator = ACCUMULATORS[named]
    else:
        accumulator = Accumulator(**named.model_dump(exclude={"architecture"}))
    floor, ties = file.amax_floor or 0.0, file.ties or "even"
    return Numerics(fmt, file.variant, accumulator, file.largest, floor, file.scale_rule, ties)


def _shapes(merged: _Merged, key: str, operation: Operation) -> tuple[Shape, ...]:
    shapes = []
    for i, entry in enumerate(merged.content.get(key, [])):
        shapes.append(validate(operation.shape, entry, merged.origins[key], f"{key}[{i}]"))
        if shapes[-1].elements() > _MOST_ELEMENTS:
            merged.refuse(key, f"{shapes[-1].label} has an operand past the limit of 2^32 elements")
        if shapes[-1].terms() > _MOST_TERMS:
            merged.refuse(key, f"{shapes[-1].label} has sums past the limit of 2^42 terms in all")
    return tuple(shapes)


def _check_keys(merged: _Merged, file: ContractFile, operation: Operation) -> None:
    """Refuses a key that could have no effect, since its author would believe in it."""
    for kernel in file.kernels:
        merged.choose("kernels", kernel, BUILTINS)
    for name in file.probes or ():
        merged.choose("probes", name, [probe.name for probe in operation.probes])
    for word in file.refuses:
        merged.choose("refuses", word, operation.refusals)
    merged.choose("out_may_be", file.out_may_be, operation.like_result)
    if not file.propagates_nan and not any(probe.poisons for probe in operation.probes):
        merged.refuse("propagates_nan", f"{operation.name} reads no cache")
    if file.amax_floor and not operation.takes_amax:
        merged.refuse("amax_floor", f"{operation.name} takes no amax")
    if file.format and not operation.fp8:
        merged.refuse("format", f"{operation.name} has no FP8 operand")
    if file.implementation.accumulator and not operation.sums:
        merged.refuse("implementation.accumulator", f"{operation.name} has no sum")
    if operation.quantization is None:
        for key in merged.content.get("quantization", {}):
            merged.refuse(f"quantization.{key}", f"{operation.name} quantizes no weights")


def _check_limits(merged: _Merged, file: ContractFile, shapes: list[Shape]) -> None:
    dtypes = {shape.input_dtype for shape in shapes}
    for section in ("implementation", "quantization"):
        for key, table in merged.content.get(section, {}).items():
            if not isinstance(table, dict) or key == "accumulator":
                continue
            if None in dtypes:
                merged.refuse(f"{section}.{key}", "must be a number, as the operation has one dtype")
            for dtype in table:
                merged.choose(f"{section}.{key}", dtype, ("f32", "bf16", "f16"))
            for dtype in dtypes - set(table):
                merged.refuse(f"{section}.{key}", f"has no limit for {dtype}")
    limits = file.implementation
    stated = limits.limits(shapes[0].input_dtype)
    if limits.byte_identical and stated.get("max_code_distance"):
        merged.refuse("implementation.max_code_distance", "contradicts byte_identical; set that to false")

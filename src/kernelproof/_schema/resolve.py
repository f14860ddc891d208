"""From the keys of a contract and its parents to the contract, with every key checked."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from kernelproof._errors import InputError, suggestion
from kernelproof._model.contract import Contract
from kernelproof.kernels._registry import BUILTINS
from kernelproof.operations import OPERATIONS
from kernelproof.operations._operation import Numerics, Operation, Shape
from kernelproof.operations._sweep import dimensions
from kernelproof.oracles._envelope import ACCUMULATORS, Accumulator
from kernelproof.oracles._formats import FORMATS

from .contract_file import BUILTIN_FOLDER, ContractFile
from .toml_files import validate

_SHAPE_KEYS = ("shapes", "probe_shapes", "interpreter_shapes", "large_shapes")
_MOST_ELEMENTS = 1 << 32
_MOST_TERMS = 1 << 42


@dataclass
class MergedKeys:
    """The keys in force after `extends`, and the file that set each, for an error to name."""

    path: Path
    content: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Path] = field(default_factory=dict)

    def overlay(self, path: Path, content: dict[str, Any]) -> None:
        """Lays a child's keys over those of its parents."""
        inherited = self.content.get("operation")
        if inherited and content.get("operation", inherited) != inherited:
            raise InputError(
                f"{path}: operation: it extends a contract for {inherited}, and cannot change that"
            )
        if "shapes" in content:  # a contract that narrows its shapes is tried at no others
            if inherited in OPERATIONS and path.parent != BUILTIN_FOLDER:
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

    def check_choice(self, key: str, value: str | None, choices: Any) -> None:
        if value is not None and value not in choices:
            hint = suggestion(value, choices) if choices else "this operation has none"
            self.refuse(key, f"{value!r} is unknown here; {hint}")


def _check_kinds(path: Path, model: type[Shape], inherited: list[dict], own: list[dict]) -> None:
    """Refuses shapes that all lack a key which every parent shape states, as that would test another mode."""
    for key in model.kinds:
        if inherited and all(key in each for each in inherited) and not any(key in each for each in own):
            raise InputError(
                f"{path}: shapes: every shape that it extends states `{key}`, and none of these does; "
                "state it, or extend a contract without it"
            )


def resolve(merged: MergedKeys, source: str, lineage: tuple[str, ...], own: Operation | None) -> Contract:
    """Checks the keys against their operation, and gives the contract. `own` is a user's operation."""
    file = validate(ContractFile, merged.content, merged.path)
    if file.operation is None:
        merged.refuse("operation", "missing; name one, or a contract to extend")
    merged.check_choice("operation", file.operation, [own.name] if own else OPERATIONS)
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
        merged.check_choice(
            "sweep", name, [d.name for d in dimensions(own_shapes[0], own_shapes, every_shape)]
        )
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


def _numerics(merged: MergedKeys, file: ContractFile, operation: Operation) -> Numerics:
    fmt, named = FORMATS[file.format or "e4m3"], file.implementation.accumulator or "float32"
    merged.check_choice("variant", file.variant, operation.variants)
    merged.check_choice("scale_rule", file.scale_rule, operation.formula.scale_rules)
    for key in ("largest", "ties"):
        if getattr(file, key) and key not in operation.formula.settings:
            merged.refuse(key, f"{operation.name} has no such setting")
    if file.largest and file.largest not in fmt.values:
        merged.refuse("largest", f"{file.largest:g} is no value of {fmt.name}, whose largest is {fmt.max:g}")
    if isinstance(named, str):
        merged.check_choice("implementation.accumulator", named, ACCUMULATORS)
        accumulator = ACCUMULATORS[named]
    else:
        accumulator = Accumulator(**named.model_dump(exclude={"architecture"}))
    floor, ties = file.amax_floor or 0.0, file.ties or "even"
    return Numerics(fmt, file.variant, accumulator, file.largest, floor, file.scale_rule, ties)


def _shapes(merged: MergedKeys, key: str, operation: Operation) -> tuple[Shape, ...]:
    shapes = []
    for i, entry in enumerate(merged.content.get(key, [])):
        shapes.append(validate(operation.shape, entry, merged.origins[key], f"{key}[{i}]"))
        if shapes[-1].elements() > _MOST_ELEMENTS:
            merged.refuse(key, f"{shapes[-1].label} has an operand past the limit of 2^32 elements")
        if shapes[-1].terms() > _MOST_TERMS:
            merged.refuse(key, f"{shapes[-1].label} has sums past the limit of 2^42 terms in all")
    return tuple(shapes)


def _check_keys(merged: MergedKeys, file: ContractFile, operation: Operation) -> None:
    """Refuses a key that could have no effect, since its author would rely on it."""
    for kernel in file.kernels:
        merged.check_choice("kernels", kernel, BUILTINS)
    for name in file.probes or ():
        merged.check_choice("probes", name, [probe.name for probe in operation.probes])
    for word in file.refuses:
        merged.check_choice("refuses", word, operation.refusals)
    merged.check_choice("out_may_be", file.out_may_be, operation.like_result)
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


def _check_limits(merged: MergedKeys, file: ContractFile, shapes: list[Shape]) -> None:
    dtypes = {shape.input_dtype for shape in shapes}
    for section in ("implementation", "quantization"):
        for key, table in merged.content.get(section, {}).items():
            if not isinstance(table, dict) or key == "accumulator":
                continue
            if None in dtypes:
                merged.refuse(f"{section}.{key}", "must be a number, as the operation has one dtype")
            for dtype in table:
                merged.check_choice(f"{section}.{key}", dtype, ("f32", "bf16", "f16"))
            for dtype in dtypes - set(table):
                merged.refuse(f"{section}.{key}", f"has no limit for {dtype}")
    limits = file.implementation
    stated = limits.limits(shapes[0].input_dtype)
    if limits.byte_identical and stated.get("max_code_distance"):
        merged.refuse("implementation.max_code_distance", "contradicts byte_identical; set that to false")

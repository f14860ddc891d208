"""Making an operation of a formula and its declared operands."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from kernelproof._errors import InputError
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._envelope import ACCUMULATORS
from kernelproof.oracles._formats import get_format
from kernelproof.oracles._microscaling import RULES
from kernelproof.oracles._tape.block_formats import from_bytes, to_bytes
from kernelproof.oracles._tape.dtypes import IN_BYTES, dtype_named, is_integer, narrow, widen
from kernelproof.oracles._tape.evaluate import exact_results
from kernelproof.oracles._tape.model import Tape
from kernelproof.oracles._tape.values import record

from .._operation import Arguments, Numerics, Operands, Operation, Probe, Reference, Rng, Shape
from . import reference
from .integers import check_indices
from .operands import Operand, Signature
from .probes import PROBES, Ordinary, index_probes
from .quantization import quantization
from .ranges import TinyAmax, range_probes
from .shapes import shape_model, sizes_of
from .ties import tie_probes
from .user_errors import as_input_error

_Function = TypeVar("_Function", bound=Callable[..., Any])
Placeholders = Callable[[Any, Numerics], Arguments]
_SETTINGS = ("fmt", "largest", "variant", "scale_rule", "ties")


class TorchBody(Protocol):
    """An operation's body in plain torch, which is traced anew for each set of operands."""

    def trace(self, operands: Sequence[Any], numerics: Numerics) -> Tape: ...

    def expect(self, arguments: Arguments, numerics: Numerics) -> Reference: ...


def operation(
    operands: Mapping[str, Operand],
    *,
    multiple_of: Mapping[str, int] | None = None,
    in_place: Sequence[str] = (),
    variants: Sequence[str] = (),
    scale_rules: Sequence[str] = (),
    harmless: Sequence[str] = (),
    **contract: Any,
) -> Callable[..., "Definition"]:
    """Makes an operation of a formula. Further keywords are the keys of its contract, `shapes` among them."""
    written = (in_place,) if isinstance(in_place, str) else tuple(in_place)
    steps = dict(multiple_of or {})
    for name, each in operands.items():
        if isinstance(each, Operand) and each.dtype == "fp4":
            if name in written or not (isinstance(last := each.dims[-1], str) or last % 2 == 0):
                raise ValueError(f"{name}: an fp4 operand has an even last dimension, and is only read")
            steps |= {last: math.lcm(steps.get(last, 1), 2)} if isinstance(last, str) else {}
    signature = Signature(dict(operands), steps, written)
    return partial(Definition, signature, tuple(variants), tuple(scale_rules), tuple(harmless), contract)


@dataclass(eq=False)
class Definition:
    """An operation. Call it on NumPy arrays for the oracle's result."""

    _signature: Signature
    _variants: tuple[str, ...]
    _scale_rules: tuple[str, ...]
    _harmless: tuple[str, ...]
    _contract: dict[str, Any]
    _formula: Callable[..., Any]
    _probes: list[tuple[Callable[..., Arguments], bool]] = field(default_factory=list)
    _kernels: list[tuple[str, Callable[..., Any]]] = field(default_factory=list)  # with "own" or "sound"
    _torch_body: Callable[..., TorchBody] | None = None  # wraps the body, if that may be torch
    _is_torch: bool | None = None  # the first trace finds this out

    def __post_init__(self) -> None:
        self.__name__, operands = self._formula.__name__, self._signature.operands
        parameters = inspect.signature(self._formula).parameters
        positional = [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
        if positional != list(operands) or not all(isinstance(each, Operand) for each in operands.values()):
            raise ValueError(f"{self.__name__} takes {positional}: declare each as an operand, in that order")
        if "scale_rule" in inspect.getfullargspec(self._formula).kwonlyargs:
            self._scale_rules = self._scale_rules or tuple(RULES)
        elif self._scale_rules:
            raise ValueError(f"scale_rules: {self.__name__} has no keyword-only parameter `scale_rule`")
        if not self._signature.tensors or not operands[positional[0]].dims:
            raise ValueError("the first operand must be a tensor, and some operand activations or weights")
        if unknown := set(self._signature.in_place) - set(self._signature.tensors):
            raise ValueError(f"in_place: {unknown.pop()!r} is no operand of activations or weights")
        for name, each in operands.items():
            scaled = operands.get(each.of)
            if each.role == "scales" and not (
                scaled and scaled.is_coded and len(scaled.dims) == len(each.block)
            ):
                raise ValueError(
                    f"{name}: {each.of!r} must be an fp8 or fp4 operand of {len(each.block)} dimensions"
                )
        if unknown := set(self._signature.multiple_of) - set(self._signature.dims):
            raise ValueError(f"multiple_of: no operand has the dimension {unknown.pop()!r}")

    def probe(self, build: Callable[..., Arguments] | None = None, *, everywhere: bool = False) -> Any:
        """Adds a probe: a function of ordinary operands and a generator, which returns those to replace."""
        if build is None:
            return partial(self.probe, everywhere=everywhere)
        self._probes.append((build, everywhere))
        return build

    def mutant(self, kernel: _Function) -> _Function:
        """Adds a faulty kernel, which `mutate` must see fail. Its docstring names the fault."""
        self._kernels.append(("own", kernel))
        return kernel

    def sound(self, kernel: _Function) -> _Function:
        """Adds a sound kernel, which `mutate` must see pass."""
        self._kernels.append(("sound", kernel))
        return kernel

    def __call__(
        self,
        *operands: Any,
        fmt: str = "e4m3",
        largest: float | None = None,
        variant: str | None = None,
        scale_rule: str | None = None,
        ties: str = "even",
    ) -> Any:
        numerics = Numerics(get_format(fmt), variant, ACCUMULATORS["float32"], largest, 0.0, scale_rule, ties)
        codes = (each.dtype == "fp8" for each in self._signature.operands.values())
        operands = tuple(x.view(numerics.fmt.dtype) if c else x for x, c in zip(operands, codes, strict=True))
        check_indices(tape := self._trace(operands, numerics))
        results = exact_results(tape, operands)
        results = [to_bytes(x) if x.itemsize == 1 and not is_integer(x.dtype) else x for x in results]
        return results[0] if len(results) == 1 else tuple(results)

    @cached_property
    def _operation(self) -> Operation:
        signature, formula = self._signature, _Formula(self)
        probes = [
            Probe(name, partial(self._build, build), everywhere=e) for name, (build, e) in PROBES.items()
        ]
        probes += [
            Probe(name, partial(self._build, build)) for name, build in index_probes(signature).items()
        ]
        for name, ties in tie_probes(signature).items():
            probes.append(Probe(name, partial(self._build_aimed, ties, formula)))
        for name, aimed in range_probes(signature).items():
            solve = partial(self._build_aimed, aimed, formula)
            tiny = isinstance(aimed, TinyAmax)
            probes.append(
                Probe(name, solve, everywhere=aimed.everywhere, underflows=tiny, applies=aimed.applies)
            )
        probes = [replace(each, build=partial(self._for_kernel, each.build)) for each in probes]
        for build, everywhere in self._probes:
            added = self._as_probe(build, everywhere=everywhere)
            probes = [*(each for each in probes if each.name != added.name or each is probes[0]), added]
        packed = any(signature.operands[name].dtype == "fp8" for name in signature.matrices[:1])
        return Operation(
            self.__name__,
            shape_model(signature),
            self._from_bank,
            partial(_expect, formula),
            tuple(probes),
            partial(quantization, signature, formula) if packed else None,
            in_place=tuple(name for name in signature.operands if name in signature.in_place),
            variants=self._variants,
            zeroable={name: tuple(range(len(each.dims))) for name, each in signature.tensors.items()},
            formula=formula,
            swept="peaks-at-the-ends",
        )

    def _built_in(
        self,
        probes: Sequence[Probe | str],
        results: Sequence[reference.OutputSpec] = (),
        placeholders: Placeholders | None = None,
        ieee: bool = False,
        **fields: Any,
    ) -> Operation:
        """Gives the operation with what only a built-in one states. Further keywords replace its fields.

        `probes` are whole probes, and the names of the derived ones to keep. `placeholders` gives
        operands of the shapes and dtypes that a shape has, where the declared dimensions do not tell them.
        With `ieee`, a kernel must overflow and give NaN where the formula does.
        """
        derived, formula = self._operation, _Formula(self, placeholders, ieee)
        by_name = {each.name: each for each in derived.probes}
        own: dict[str, Any] = {
            "probes": tuple(by_name[each] if isinstance(each, str) else each for each in probes),
            "expect": partial(reference.expect_named, results, formula)
            if results
            else partial(reference.expect, formula),
            "formula": formula,
            "swept": None,
            "drafts": False,
        }
        return replace(derived, **own | fields)

    def _as_probe(self, build: Callable[..., Arguments], name: str = "", **flags: Any) -> Probe:
        """Makes a probe of a function that takes ordinary operands and returns those to replace."""
        label = name or build.__name__
        whole = partial(self._for_kernel, partial(self._build_own, build, label))
        return Probe(label.strip("_").replace("_", "-"), whole, **flags)

    def _from_bank(self, bank: Bank, draw: Draw, shape: Shape, numerics: Numerics) -> Operands:
        return self._signature.from_bank(bank, draw, sizes_of(shape), numerics.fmt)

    def _for_kernel(self, build: Callable[..., Arguments], *arguments: Any) -> Arguments:
        return self._signature.for_kernel(build(*arguments))

    def _build(self, build: Any, shape: Shape, numerics: Numerics, rng: Rng) -> Arguments:
        return build(self._signature, sizes_of(shape), numerics, rng)

    def _build_aimed(
        self, aimed: Any, formula: "_Formula", shape: Shape, numerics: Numerics, rng: Rng
    ) -> Arguments:
        arguments = self._build(partial(aimed, formula.at(shape, numerics)), shape, numerics, rng)
        return arguments | self._signature.typical_integers(sizes_of(shape))  # the tape holds for these alone

    def _build_own(self, build: Any, label: str, shape: Shape, numerics: Numerics, rng: Rng) -> Arguments:
        arguments = self._build(Ordinary(), shape, numerics, rng)
        with as_input_error(f"the probe {label} of {self.__name__}"):
            for name, new in self._with_settings(build, numerics)(dict(arguments), rng).items():
                if not isinstance(old := arguments[name], np.ndarray):
                    arguments[name] = float(np.float32(new))
                    continue
                new = np.broadcast_to(new, old.shape)
                real = widen(new) if new.dtype == old.dtype else new.astype(float)
                arguments[name] = narrow(real, old.dtype)
        return arguments

    def _trace(self, operands: Sequence[Any], numerics: Numerics, ieee: bool = False) -> Tape:
        if body := self._as_torch(operands, numerics):
            return body.trace(operands, numerics)
        return self._record(operands, numerics, ieee)

    def _as_torch(self, operands: Sequence[Any], numerics: Numerics) -> TorchBody | None:
        """Gives the body as torch, or None if it is a formula.

        A body that names no building block is torch, unless it can be recorded as a formula all the same.
        """
        if self._torch_body and self._is_torch is None:
            try:
                self._record(operands, numerics)
                self._is_torch = False
            except Exception:
                self._is_torch = True
        return self._bound_torch_body(numerics) if self._is_torch else None

    @lru_cache(8)  # noqa: B019
    def _bound_torch_body(self, numerics: Numerics) -> TorchBody:
        assert self._torch_body
        if self._scale_rules:
            raise TypeError("only a formula can have a `scale_rule`, and this body is torch")
        return self._torch_body(self, self._with_settings(self._formula, numerics))

    def _with_settings(self, function: Callable[..., Any], numerics: Numerics) -> Callable[..., Any]:
        """Binds the contract's settings that a function names as keyword-only parameters."""
        rule = numerics.scale_rule or next(iter(self._scale_rules), None)
        settings = (
            numerics.fmt.name,
            numerics.largest or numerics.fmt.max,
            numerics.variant,
            rule,
            numerics.ties,
        )
        wanted = inspect.getfullargspec(function).kwonlyargs
        return partial(
            function, **{key: each for key, each in zip(_SETTINGS, settings, strict=True) if key in wanted}
        )

    def _record(self, operands: Sequence[Any], numerics: Numerics, ieee: bool = False) -> Tape:
        numbers = (np.int32 if each.is_integer else np.float32 for each in self._signature.operands.values())
        typed = zip(operands, numbers, strict=True)
        arrays = (each if isinstance(each, np.ndarray) else np.array(each, dtype) for each, dtype in typed)
        declared = (IN_BYTES.get(each.dtype) for each in self._signature.operands.values())
        arrays = (from_bytes(x, dtype) for x, dtype in zip(arrays, declared, strict=True))
        keys = tuple((x.shape, x.dtype, x.tobytes() if is_integer(x.dtype) else None) for x in arrays)
        return self._trace_once(keys, numerics, ieee)

    @lru_cache(64)  # noqa: B019
    def _trace_once(
        self, keys: tuple[tuple[Any, np.dtype, bytes | None], ...], numerics: Numerics, ieee: bool
    ) -> Tape:
        """Records the tape that follows from each operand's shape and dtype, and from any integers."""
        declared = self._signature.operands
        operands = {
            name: placeholder(shape, dtype)
            if contents is None
            else np.frombuffer(contents, dtype).reshape(shape)
            for name, (shape, dtype, contents) in zip(declared, keys, strict=True)
        }
        for name, each in operands.items():
            if declared[name].dtype == "fp8" and each.dtype != numerics.fmt.dtype:
                raise ValueError(f"{name} is {each.dtype.name}, not {numerics.fmt.dtype.name}")
        blocks = {name: each.block for name, each in declared.items() if each.block}
        tape = record(
            self._with_settings(self._formula, numerics),
            operands,
            numerics.fmt,
            blocks,
            self._signature.in_place,
        )
        return replace(tape, amax_floor=numerics.amax_floor, ieee=ieee)


def _expect(formula: "_Formula", arguments: Arguments, numerics: Numerics) -> Reference:
    if body := formula._definition._as_torch(list(arguments.values()), numerics):
        return body.expect(arguments, numerics)
    check_indices(formula.trace(list(arguments.values()), numerics))
    return reference.expect(formula, arguments, numerics)


def placeholder(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Gives an array of zeros that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class _Formula:
    """A definition as the `Formula` that the rest of the package works with."""

    def __init__(
        self, definition: Definition, placeholders: Placeholders | None = None, ieee: bool = False
    ) -> None:
        self._definition, self.harmless, self._placeholders = definition, definition._harmless, placeholders
        self._ieee, self.scale_rules = ieee, definition._scale_rules
        self.settings = set(inspect.signature(definition._formula).parameters).intersection(_SETTINGS)

    def trace(self, operands: Sequence[Any], numerics: Numerics) -> Tape:
        with as_input_error(f"the formula {self._definition.__name__}", InputError):
            return self._definition._trace(operands, numerics, self._ieee)

    def at(self, shape: Shape, numerics: Numerics) -> Tape:
        if self._placeholders:
            return self.trace(list(self._placeholders(shape.complete(), numerics).values()), numerics)
        signature, sizes = self._definition._signature, sizes_of(shape.complete())
        operands = {
            name: placeholder(size, dtype_named(signature.operands[name].dtype, numerics.fmt))
            for name, size in signature.shapes(sizes).items()
        }
        integers = signature.typical_integers(sizes)
        is_torch = self._definition._as_torch(list((operands | integers).values()), numerics)
        if is_torch:  # torch is traced on real values
            operands = Ordinary()(signature, sizes, numerics, np.random.default_rng(0))
        return self.trace(list((operands | integers).values()), numerics)

    def kernels(self, numerics: Numerics) -> list[tuple[str, str, Callable[..., Any]]]:
        return [
            (
                kind,
                (inspect.getdoc(each) or each.__name__).splitlines()[0],
                self._definition._with_settings(each, numerics),
            )
            for kind, each in self._definition._kernels
        ]

    def inputs(self) -> str:
        codes = [build.__code__ for build, _ in self._definition._probes]
        return repr([self._definition._signature, *map(inspect.getsource, codes)])

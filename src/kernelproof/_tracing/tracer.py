"""Following a function's aten operators as torch runs them on the CPU."""

import inspect
import math
import os
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelproof._execution.buffers import numpy_dtype, to_numpy
from kernelproof.oracles._tape.values import Value, expression_of

from .arithmetic import ARITHMETIC, EXACT, ON_BITS, along
from .decompositions import COMPLEX, DECOMPOSITIONS
from .indexing import OPERATORS, OperatorCall
from .memory import TensorValues, storage_of, whole_storage
from .recorder import CannotFollow, TorchRecorder, Trait, expanded
from .results import tensors_in

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# These give the same for every sound kernel.
_CERTAIN = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "isnan")
_REDUCING = ("sum", "any", "all")  # along the axes in their second argument
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DISCONTINUOUS = ("fmod", "nextafter")  # these are exact, and a range around their input tells nothing
_CLOSE = 2.0**-20  # how near to torch's own a value must be to leave the tape as a Python number


class Tracer(TorchDispatchMode):
    """Runs each operator in torch, and records the steps that stand for it."""

    def __init__(self, tape: TorchRecorder) -> None:
        super().__init__()
        self.tape, self.memory = tape, TensorValues(tape)
        self.own: dict[int, Tensor] = {}  # by storage: the operands, and all that the function has made
        self.written: set[int] = set()  # storages
        self.problem: CannotFollow | None = None  # which counts even if the function catches it
        self._caller: FrameType | None = None
        self._decomposing: list[Any] = []  # the operators whose decompositions are running

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, and take seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda each: each if each.is_cpu else each.cpu(), (args, kwargs or {})
        )
        kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
        if not self._decomposing:
            self.tape.text = self.expression() or func.overloadpacket.__name__
        try:
            result = self._run(func, args, kwargs)
        except CannotFollow as problem:
            self.problem = self.problem or CannotFollow(f"{problem} in `{self.tape.text}`")
            raise
        if func is torch.ops.aten.lift_fresh.default or not func.is_view:
            inputs = {storage_of(each) for each in _tensors((args, kwargs))} if not func.is_view else ()
            self.own |= {
                storage_of(each): each for each in _tensors(result) if storage_of(each) not in inputs
            }
        return result

    def expression(self) -> str:
        """Gives the expression that is being evaluated in the innermost code that is not torch's or ours."""
        frame = inspect.currentframe()
        while frame and frame is not self._caller and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        return expression_of(frame)[:120] if frame and frame is not self._caller else ""

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
        """Runs the function under this tracer, and gives the tensors that it returns."""
        self._caller = inspect.currentframe()
        try:
            with _ValueReads(self), self:
                return tensors_in(function(*arguments))
        finally:
            self._caller = None
            if self.problem:
                raise self.problem from None

    def leave_tape(self, tensor: Tensor) -> None:
        """Records that Python code has seen a tensor's values, and may do anything with them."""
        if not self.memory.follows(tensor):
            return
        tape, value = self.tape, self.memory.read(tensor)
        if tensor.is_floating_point():
            traced = tape.constant(to_numpy(tensor))
            near = tape.step("at_least", abs(traced) * _CLOSE, abs(value - traced))
            tape.require(tape.step("where", tape.step("equal", value, traced), tape.constant(1), near))
            tape.slack = 2 * _CLOSE
        elif Trait.COUNT not in tape.traits(value):  # a count only steers a loop over the chosen
            tape.require(tape.is_as_traced(value, tensor))

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operator, and records it if its result is a float or depends on a value on the tape."""
        name = func.overloadpacket.__name__
        if func.namespace == "prims":
            with self:
                return func.impl_aten(*args, **kwargs)
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
            func.name(), _COMPOSITE
        ):
            with self:  # autograd has done this already, unless it is off
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or Tag.inplace_view in func.tags or name == "_unsafe_view":
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "profiler") or _is_random(func, name):
            raise CannotFollow(f"the operator {func}")
        if func._schema.is_mutable:
            return self._in_place(func, name, args, kwargs)
        result, inputs = func(*args, **kwargs), _tensors((args, kwargs))
        results, followed = _tensors(result), list(filter(self.memory.follows, inputs))
        if name in _UNINITIALIZED:
            self._leave_unjudged(result)
        elif name in _CERTAIN or not inputs or (name in ("eq", "ne") and args[0] is args[1]):
            pass
        elif not any(each.numel() for each in results):
            for each in followed if not results or Tag.dynamic_output_shape in func.tags else ():
                if not results or Trait.TOP_K not in self.tape.traits(self.memory.read(each)):
                    self.leave_tape(each)
        elif followed or (any(map(_is_float, results)) and name not in OPERATORS) or name in ("mm", "bmm"):
            self._record(OperatorCall(self.tape, self.memory, func, results), name, args, kwargs)
        return result

    def _record(self, call: OperatorCall, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Gives each result of an operator its value on the tape. Raises CannotFollow if no step fits."""
        inputs, is_float = _tensors((args, kwargs)), any(map(_is_float, call.results))
        if not is_float and not any(map(self.memory.follows, inputs)):
            return
        values: Any = NotImplemented
        if any(each.is_complex() for each in (*inputs, *call.results)):
            values = self._decomposed(call.operator, name, args, kwargs)
        elif name in _DISCONTINUOUS:
            values = [self._computed_by_torch(call, each, inputs) for each in call.results]
        elif name == "sum" and not inputs[0].numel():
            values = self.tape.constant(0)
        elif name in OPERATORS:
            values = OPERATORS[name](call, *args, **kwargs)
        elif operator := EXACT.get(name) or (ARITHMETIC.get(name) if is_float else None):
            read = partial(self._operand, {}, call.operator)
            values = operator(self.tape, *map(read, _without_target(name, args)), **kwargs)
        elif is_float or (name in DECOMPOSITIONS and any(map(_is_float, inputs))):
            values = self._decomposed(call.operator, name, args, kwargs)
        elif name in ON_BITS and not kwargs and self._are_bits(inputs, call.results[0]):
            dtype = numpy_dtype(call.results[0].dtype)
            parts = (call.read(torch.as_tensor(each)) for each in (call.results[0], *args))
            values = self.tape.step("integer", *parts, dtype=dtype, detail=(ON_BITS[name], dtype))
        else:
            dims = args[1] if name in _REDUCING and len(args) > 1 else None
            values = [self._computed_by_torch(call, each, inputs, dims) for each in call.results]
        if values is NotImplemented:
            raise CannotFollow(f"the operator {call.operator}")
        for tensor, value in zip(map(_real_view, call.results), tree_leaves(values), strict=True):
            if tensor.numel():
                self.memory.assign(
                    tensor, expanded(self.tape.stored(value, tensor.dtype), tuple(tensor.shape))
                )

    def _are_bits(self, inputs: list[Tensor], result: Tensor) -> bool:
        """Says whether an integer operator works on the bits of floats."""
        traits = (self.tape.traits(self.memory.read(each)) for each in filter(self.memory.follows, inputs))
        return result.dtype not in (torch.bool, torch.int64) and any(Trait.BITS in each for each in traits)

    def _operand(self, known: dict[int, Value], func: Any, argument: Any) -> Any:
        """Gives an argument's value. A tensor that is passed twice is one value, so a square is known."""
        if not torch.is_tensor(argument):
            return argument
        if not argument.numel():
            raise CannotFollow(f"the operator {func} on an empty tensor")
        return known.setdefault(id(argument), self.memory.read(argument))

    def _in_place(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the out-of-place form of an operator, and records its results as writes to the targets."""
        outs = [each.name for each in func._schema.arguments if each.is_out]
        targets = [kwargs[each] for each in outs] or [args[0]]
        plain = f"__{name[3:]}" if name.startswith("__i") else name if outs else name.removesuffix("_")
        if (plain == name and not outs) or not hasattr(torch.ops.aten, plain):
            raise CannotFollow(f"the operator {func}")
        with self:
            new = getattr(torch.ops.aten, plain)(*args, **{k: v for k, v in kwargs.items() if k not in outs})
        for target, source in zip(targets, _tensors(new), strict=True):
            if storage_of(target) not in self.own:
                raise CannotFollow("a write to a tensor that is not among the arguments")
            if outs and target.shape != source.shape:
                target.resize_(source.shape)
            self.written.add(storage_of(target))
            if target.numel() and (self.memory.follows(source) or self.memory.follows(target)):
                value = self.memory.read(_real_view(source))
                value = value if source.dtype == target.dtype else self.tape.stored(value, target.dtype)
                self.memory.write(_real_view(target), value)
            target.copy_(source)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _decomposed(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Traces an operator's decomposition. Gives NotImplemented if it has none."""
        decomposition: Callable[..., Any] | None = DECOMPOSITIONS.get(name) or decomposition_table.get(func)
        if any(each.is_complex() for each in _tensors(args)):
            are_complex = all(torch.is_tensor(each) and each.is_complex() for each in args)
            decomposition = COMPLEX.get(name) if are_complex else None
        if decomposition is None or func in self._decomposing:
            return NotImplemented
        self._decomposing.append(func)
        self.tape.depth += 1
        try:
            with self:
                args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
                parts = decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()
            self.tape.depth -= 1
        return [self.memory.read(_real_view(each)) for each in _tensors(parts)]

    def _computed_by_torch(
        self, call: OperatorCall, result: Tensor, inputs: list[Tensor], dims: Any = None
    ) -> Value:
        """Gives torch's own result, which is judged only where all sound kernels have the same inputs."""
        tape, followed = self.tape, list(filter(self.memory.follows, inputs))
        conditions = list(map(call.is_as_traced, followed))
        if not (is_pointwise := Tag.pointwise in call.operator.tags or "shift" in str(call.operator)):
            conditions = [tape.all(along(each, dims)) for each in conditions]
            conditions = [expanded(each, tuple(result.shape)) for each in conditions]
        value = reduce(tape.provided, conditions, call.read(result))
        if not is_pointwise and Trait.TOP_K in tape.traits(value):
            tape.mark(value, Trait.COUNT)
        return value

    def _leave_unjudged(self, tensor: Tensor) -> None:
        """Marks a new tensor as unjudged, since a kernel may have anything where nothing is written."""
        if tensor.numel() and not tensor.is_complex():
            whole = whole_storage(tensor)
            whole.view(torch.uint8).zero_()
            dtype = numpy_dtype(tensor.dtype) if tensor.is_floating_point() else np.dtype(np.float32)
            self.memory.assign(whole, self.tape.constant(np.full(len(whole), math.nan, dtype)))


class _ValueReads(TorchFunctionMode):
    """Sees Python code read a tensor's values with no operator, as `tolist` and `numpy` do."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self._tracer
        if func in (Tensor.__repr__, Tensor.__format__):
            with _disable_current_modes():
                return func(*args, **kwargs or {})
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            tracer.tape.text = tracer.expression()
            if func is not Tensor.tolist and _is_float(args[0]) and tracer.memory.follows(args[0]):
                tracer.problem = CannotFollow(f"a computation outside torch in `{tracer.tape.text}`")
                raise tracer.problem
            with _disable_current_modes():
                tracer.leave_tape(args[0])
        return func(*args, **kwargs or {})


def _without_target(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drops the target of a copy or a fill, which gives only its shape."""
    return (None, *args[1:]) if name in ("copy", "fill", "zero") else args


def _is_random(func: Any, name: str) -> bool:
    return Tag.nondeterministic_seeded in func.tags and name not in DECOMPOSITIONS


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

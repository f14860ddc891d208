"""The base of the layers: when a kernel is made ready, and whether a call may use it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from kernelproof.kernels._registry import Kernel, Unavailable
from kernelproof.kernels.dispatch import _guards, _packed
from kernelproof.kernels.dispatch._choice import KernelChoice
from kernelproof.kernels.dispatch._writes import WriteWatch

Device = torch.device | str | None
Operands = dict[str, tuple[Tensor, tuple[int, ...]]]  # by name, each with the shape of the contract

_UNPREPARED = "not prepared: call prepare() after loading the weights"
_CHANGED = "the weight or its packed copy has changed: call prepare()"
_IN_DOUBT = "the weight may have been written: call the module once just before the capture"


class Path(NamedTuple):
    """The name of the kernel that a call went to, or None for the unfused expression, and why."""

    kernel: str | None
    reason: str


class Ready(NamedTuple):
    """A loaded kernel, with what tells whether it may still be used."""

    path: Path
    kernel: Kernel
    device: torch.device
    # These two are there if the weight is packed.
    stamp: _packed.Stamp | None = None
    watch: WriteWatch | None = None


def parameter(shape: tuple[int, ...], device: Device) -> nn.Parameter:
    """Gives an uninitialized BF16 weight whose updates torch counts, even if built in inference mode."""
    with torch.inference_mode(False):
        return nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device=device), requires_grad=False)


class Dispatched(nn.Module):
    """A layer with one weight, which gives each call to its kernel or else to its unfused expression."""

    _codes: Tensor | None
    _scale: Tensor | None
    # A layer's methods. Each takes the layer's inputs, and `_fused` takes the kernel before them.
    _operands: Callable[..., Operands]
    _fused: Callable[..., Tensor]
    _unfused: Callable[..., Tensor]

    def __init__(
        self, choice: KernelChoice, shape: tuple[int, int], prepack: _packed.Prepack | None, device: Device
    ) -> None:
        if min(shape) < 1:
            raise ValueError(f"the weight would have shape {list(shape)}, but each size must be at least 1")
        super().__init__()
        self.weight = parameter(shape, device)
        self.register_buffer("_codes", None, persistent=False)
        self.register_buffer("_scale", None, persistent=False)
        self.last_path: Path | None = None
        self._choice, self._shape, self._prepack = choice, shape, prepack
        self._state: Ready | str = _UNPREPARED  # a string says why no kernel is ready

    def prepare(self) -> None:
        """Chooses the kernel and packs the weight. Call it after any loading but `load_state_dict`."""
        self._state = _UNPREPARED
        if _packed.is_capturing():
            raise RuntimeError("a graph is being captured: load the weights and call prepare() before that")
        if self.weight.is_meta:
            return
        try:
            self._state = self._make_ready()
        except Unavailable as reason:
            self._state = str(reason)
        finally:
            if isinstance(self._state, str):
                self._close(self._state)

    def _close(self, reason: str) -> None:
        self._state = reason
        if self._scale is not None:
            # A captured graph passes no guard. Let it give NaN rather than the old weights' result.
            self._scale.fill_(torch.nan)

    def _make_ready(self) -> Ready:
        device = self.weight.device
        if reason := _guards.operand("weight", self.weight, self._shape, device):
            raise Unavailable(reason)
        with torch.cuda.device_of(self.weight):
            name, kernel = self._choice.load(self._shape, device)
        path = Path(name, f"the call is inside the contract {self._choice.operation}")
        if not self._prepack:
            return Ready(path, kernel, device)
        self._codes, self._scale = _packed.pack(self._prepack, self.weight, self._codes, self._scale)
        stamp = _packed.Stamp(self.weight, self._codes, self._scale)
        return Ready(path, kernel, device, stamp, WriteWatch(self.weight))

    def _dispatch(self, *inputs: Tensor, refusal: str | None = None) -> Tensor:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            reason = "the call is being traced, and a trace would keep no guard"
        elif isinstance(self._state, str):
            reason = self._state
        elif refusal := refusal or self._refusal(self._state, self._operands(*inputs)):
            reason = refusal
        else:
            self.last_path = self._state.path
            with torch.cuda.device_of(self.weight):
                return self._fused(self._state.kernel, *inputs)
        self.last_path = Path(None, reason)
        return self._unfused(*inputs)

    def _refusal(self, ready: Ready, operands: Operands) -> str | None:
        operands = {"weight": (self.weight, self._shape), **operands}
        for name, (tensor, shape) in operands.items():
            if reason := _guards.operand(name, tensor, shape, ready.device):
                return reason
        tensors = (tensor for tensor, _ in operands.values())
        return _guards.mode(tensors, ready.device) or self._staleness(ready)

    def _staleness(self, ready: Ready) -> str | None:
        """Says why the packed weights may be out of date. It reads the weight only after a possible write."""
        if not (self._prepack and ready.stamp and ready.watch):
            return None
        weight, codes, scale = self.weight, self._codes, self._scale
        recorded = not ready.stamp.fits(weight, codes, scale)
        if not recorded and ready.watch.is_untouched(weight):
            return None
        if _packed.is_capturing():
            return _CHANGED if recorded else _IN_DOUBT
        if recorded or not _packed.matches(self._prepack, weight, codes, scale):
            self._close(_CHANGED)
            return _CHANGED
        self._state = ready._replace(watch=WriteWatch(weight))
        return None

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if f"{prefix}weight" in state_dict:
            self.prepare()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves or casts the weights for `to`, `half` and the like, but never the codes and scales."""
        device, dtype, packed = self.weight.device, self.weight.dtype, (self._codes, self._scale)
        self._codes = self._scale = None
        try:
            # A weight whose updates are counted must not become an inference tensor.
            with nullcontext() if self.weight.is_inference() else torch.inference_mode(False):
                super()._apply(fn, recurse)
        finally:
            if self.weight.device == device:
                self._codes, self._scale = packed
        moved = self.weight.device != device
        if self._state != _UNPREPARED and (moved or dtype != self.weight.dtype == torch.bfloat16):
            self.prepare()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Gives an unprepared copy, which may be restored on another machine or before its weights."""
        buffers = {**self._buffers, "_codes": None, "_scale": None}
        return {**super().__getstate__(), "_buffers": buffers, "_state": _UNPREPARED, "last_path": None}

"""The built-in operations. Each binds a kernel's signature to its oracle, operands and probes. Private."""

from . import (
    _attention,
    _block_quantizers,
    _codec,
    _experts,
    _fp4_gemm,
    _gate,
    _gemm,
    _kv_read,
    _kv_store,
    _mla_decode,
    _mla_store,
    _norms,
    _prepack,
    _routing,
    _tail,
    _w8a8,
)
from . import _kv_sweep as _kv_sweep  # Importing it registers the dimensions that attention is swept along.
from ._operation import Operation

OPERATIONS: dict[str, Operation] = {
    operation.name: operation
    for family in (
        _codec,
        _prepack,
        _gemm,
        _tail,
        _gate,
        _kv_store,
        _kv_read,
        _w8a8,
        _block_quantizers,
        _fp4_gemm,
        _attention,
        _mla_store,
        _mla_decode,
        _norms,
        _routing,
        _experts,
    )
    for operation in family.OPERATIONS
}

"""A saved case: one safetensors file with the operands, and all else as JSON in its metadata."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import TomlTable
from kernelproof._model.result import Finding
from kernelproof._running.cases import probe_of
from kernelproof._running.prepared import PreparedCase
from kernelproof._schema.load import load_contract, restore_contract
from kernelproof._schema.own_operations import operations_in
from kernelproof._schema.toml_files import validate
from kernelproof.fixtures._bank import Provenance
from kernelproof.operations._operation import Arguments, Operands, Probe
from kernelproof.oracles._formats import FORMATS

FORMAT = 1
_KEY = "kernelproof.case"
_OTHER = "other."  # before the names of a state case's second set of operands


class _Operand(TomlTable):
    name: str
    number: bool | int | float | None = None  # of one that is no tensor
    fp8: str | None = None  # the format of a tensor that is stored as bytes


class _Record(TomlTable):
    format: int
    contract_name: str
    contract: dict[str, Any]
    lineage: list[str]
    is_own: bool | None = None  # whether its operation is a user's; without it, one of that name wins
    kind: Literal["bank", "probe", "views", "state", "refusal", "call"]
    probe: str
    exact: bool
    shape: dict[str, Any]
    seed: int
    operands: list[_Operand]  # in the order of the signature
    other_operands: list[_Operand]
    entry: int | None = None  # of the bank, and the rest of this group only for a bank case
    stand_in: bool | None = None
    provenance: dict[str, str] | None = None
    quantization: dict[str, float] | None = None  # which no kernel changes
    kernel: str  # for the reader, as are the findings: a replay runs only the kernel that it is given
    findings: list[dict[str, str]]
    sha256: str = ""


def to_bytes(prepared: PreparedCase, kernel: str, findings: list[Finding]) -> bytes:
    contract, case = prepared.contract, prepared.case
    tensors: dict[str, np.ndarray] = {}
    from_bank, origin = case.kind == "bank", prepared.operands.provenance
    record = _Record(
        format=FORMAT,
        contract_name=contract.name,
        contract=contract.stated,
        lineage=list(contract.lineage),
        is_own=contract.is_own,
        kind=case.kind,
        probe=case.name,
        exact=probe_of(contract, case).exact,
        shape=case.shape.model_dump(exclude_none=True),
        seed=case.seed,
        operands=_store(prepared.job.arguments, "", tensors),
        other_operands=_store(prepared.job.other_contents or {}, _OTHER, tensors),
        entry=case.entry if from_bank else None,
        stand_in=case.stand_in if from_bank else None,
        provenance=asdict(origin) if origin else None,
        quantization=prepared.standard.quantization if from_bank else None,
        kernel=kernel,
        findings=[{"check": each.check, "message": each.message} for each in findings],
    ).model_dump(exclude_none=True)
    return save(tensors, {_KEY: json.dumps(record | {"sha256": _checksum(record, tensors)})})


def read(path: Path, operation: str | None = None, operations: Sequence[Path] = ()) -> PreparedCase:
    """Reads a saved case. A user's operation is the one named, or is looked for in the files `operations`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        return _read(path, operation, operations)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a saved case: {error}") from None


def _read(path: Path, operation: str | None, operations: Sequence[Path]) -> PreparedCase:
    with safe_open(path, "np") as file:
        if _KEY not in (metadata := file.metadata() or {}):
            raise InputError(f"{path} is not a case that `kernelproof hunt` or `export` saved")
        content = json.loads(metadata[_KEY])
        if content["format"] > FORMAT:
            raise InputError(f"{path} has format {content['format']}, which needs a newer kernelproof")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    record = validate(_Record, content, path)
    if record.sha256 != _checksum(content, tensors):
        raise ValueError("its checksum does not match")
    stated = record.contract.get("operation")
    may_be_own = not record.lineage and record.is_own is not False
    if may_be_own and operation is None and stated in operations_in(operations):
        operation = stated
    own = load_contract(operation, operations) if operation and may_be_own else None
    contract = restore_contract(record.contract, tuple(record.lineage), path, own, bool(record.is_own))
    # The file stands in for the probe, which a later version may build otherwise or not at all.
    probe = Probe(record.probe, lambda *_: _restore(record.other_operands, _OTHER, tensors), record.exact)
    shape = validate(contract.operation.shape, record.shape, path)
    origin = Provenance(**record.provenance) if record.provenance else None
    prepared = PreparedCase(
        replace(contract, name=record.contract_name, operation=replace(contract.operation, probes=(probe,))),
        Case(record.kind, shape, record.seed, record.probe, record.entry or 0, bool(record.stand_in)),
        Operands(_restore(record.operands, "", tensors), origin),
        record.quantization or {},
    )
    if record.kind != "refusal":
        _ = prepared.job, prepared.standard  # the oracle refuses operands that do not fit together
    return prepared


def _store(arguments: Arguments, prefix: str, tensors: dict[str, np.ndarray]) -> list[_Operand]:
    operands = []
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            fp8 = next((key for key, fmt in FORMATS.items() if fmt.dtype == value.dtype), None)
            tensors[prefix + name] = np.asarray(value.view(np.uint8) if fp8 else value, order="C")
            operands.append(_Operand(name=name, fp8=fp8))
        else:
            operands.append(_Operand(name=name, number=value))
    return operands


def _restore(operands: list[_Operand], prefix: str, tensors: dict[str, np.ndarray]) -> Arguments:
    arguments: Arguments = {}
    for each in operands:
        value: Any = tensors[prefix + each.name] if each.number is None else each.number
        arguments[each.name] = value.view(FORMATS[each.fp8].dtype) if each.fp8 else value
    return arguments


def _checksum(record: dict[str, Any], tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(record | {"sha256": ""}, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode() + tensor.tobytes())
    return digest.hexdigest()

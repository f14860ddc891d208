"""Digests that tell whether a contract, kernel or bank is still the same, here or on another machine."""

import hashlib
import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._execution.names import identity, is_program, kernel_files
from kernelproof._execution.user_kernels import split
from kernelproof._model.contract import Contract
from kernelproof._running.selection import select
from kernelproof._store.records import BankRecord, Pair
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._checkpoint import Checkpoint
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels._registry import BUILTINS

_BANK_BYTES, _BLOCK = 1 << 29, 1 << 16  # of a larger bank, that much is read, in evenly spaced blocks


def kernel_hashes(kernel: str) -> dict[str, str]:
    """Gives a digest for each file that the kernel's name has. What these load is in its footprint."""
    place = Path(split(kernel)[0]).expanduser()
    hashes: dict[str, str] = {}
    try:
        for path in kernel_files(kernel) or ([place] if place.suffix == ".py" and place.is_file() else []):
            hashes[path.name] = _digest([hashes.get(path.name, "").encode(), _digest(_blocks(path)).encode()])
    except OSError as error:
        raise InputError(f"kernel {kernel}: cannot read {error.filename}: {error.strerror}") from None
    return hashes


def kernel_place(kernel: str) -> str:
    """Gives a name that is the same for every spelling of a kernel, and for no other file of its name."""
    if kernel in BUILTINS:
        return kernel
    if is_program(kernel):
        return shlex.join(identity(kernel))
    place, function = identity(kernel)
    if not place.endswith(".py") and (files := list(_modules(place, [os.getcwd(), *sys.path]))):
        place = os.path.realpath(files[-1])
    return f"{place}:{function}"


def contract_place(contract: Contract) -> str:
    """Gives a file's real path, or the name of a built-in contract or of a project's operation."""
    path = os.path.expanduser(contract.source)
    is_file = contract.source not in contract.lineage and ("." in path or os.path.isfile(path))
    return os.path.realpath(path) if is_file else contract.source


def contract_of(pair: Pair) -> Contract:
    """Loads a pair's contract on this machine, as it is now."""
    return replace(select([pair.contract_source], ["torch"]).pairs[0][0], name=pair.contract)


def same_contract(pair: Pair) -> Contract:
    """Loads a pair's contract, and raises InputError unless it is as the run found it."""
    if (contract := contract_of(pair)).digest != pair.contract_hash:
        raise InputError(f"contract {pair.contract} is not the same as when the run began")
    return contract


def same_bank(record: BankRecord) -> Bank:
    if bank_fingerprint(bank := open_bank(record.name)) != record.fingerprint:
        raise InputError(f"bank {record.name} is not the same as when the run began")
    return bank


def differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [key for key in {**before, **now} if before.get(key) != now.get(key)]


def bank_fingerprint(bank: Bank) -> str:
    if not (paths := _local_files(bank)):
        return bank.origin  # synthetic, or a hub's revision, which names its content
    tensors = bank.model.tensors
    assert isinstance(tensors, Checkpoint)
    try:
        sizes = [path.stat().st_size for path in paths]
        step = max(-(-sum(sizes) // _BANK_BYTES), 1)
        digests = [_digest(_blocks(path, step)) for path in paths]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    content = json.dumps([bank.model.config, dict(tensors.files), sizes, digests], sort_keys=True)
    # A store from before FP4 was read has other units for the same files, and its cases drew other matrices.
    return _digest([content.encode(), b"FP4" * bank.has_fp4])


def last_writes(banks: list[Bank]) -> dict[str, int]:
    """Gives the time of the last write to each bank that is too large for its fingerprint to read whole."""
    files = {bank.name: [path.stat() for path in _local_files(bank)] for bank in banks}
    return {
        name: max(file.st_mtime_ns for file in its)
        for name, its in files.items()
        if sum(file.st_size for file in its) > _BANK_BYTES
    }


def _local_files(bank: Bank) -> list[Path]:
    tensors = bank.model.tensors
    if not isinstance(tensors, Checkpoint) or not os.path.isabs(bank.name):
        return []
    return [Path(str(tensors.open(name).path)) for name in sorted(set(tensors.files.values()))]


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _blocks(path: Path, step: int = 1) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block
            file.seek((step - 1) * _BLOCK, os.SEEK_CUR)


def _modules(name: str, search: list[str]) -> Iterator[Path]:
    """Gives the files of a dotted name: its packages, then its module."""
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, search)):
            return
        if spec.origin:
            yield Path(spec.origin)
        search = list(spec.submodule_search_locations or ())

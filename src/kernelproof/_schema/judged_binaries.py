"""The record of AITER's binaries that have been judged, with one CSV file for each family of them."""

import csv
import hashlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import kernelproof

_FOLDER = Path(kernelproof.__file__).parent / "kernels" / "judged_binaries"


@dataclass(frozen=True)
class JudgedBinary:
    binary: str  # its path under AITER's hsa folder
    sha256: str  # so that another build of the same name does not count as judged
    contract: str
    status: str  # pass, or known for a defect that is on record
    cases: str
    ran_on: str


def digest(binary: Path) -> str:
    return hashlib.sha256(binary.read_bytes()).hexdigest()[:16]


def read_judged() -> list[JudgedBinary]:
    files = sorted(_FOLDER.glob("*.csv"))
    return [JudgedBinary(**row) for file in files for row in csv.DictReader(file.read_text().splitlines())]


def record_judged(row: JudgedBinary) -> None:
    """Adds the row, in place of an earlier one for the same binary and contract."""
    family = Path(row.binary).parts[1]
    rows = {(each.binary, each.contract): each for each in (*read_judged(), row)}
    with (_FOLDER / f"{family}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [each.name for each in fields(JudgedBinary)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(asdict(rows[key]) for key in sorted(rows) if Path(key[0]).parts[1] == family)

"""What `kernelproof list` says of the installed AITER's binaries and tiles."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kernelproof._schema.choices import every_choice
from kernelproof._schema.judged_binaries import digest, read_judged
from kernelproof.kernels._aiter.package import shipped


def families() -> Iterator[str]:
    """Gives a line for each folder of binaries, with how many of them have been judged."""
    root, statuses = shipped("hsa"), _statuses()
    totals = Counter(_family(path, root) for path in root.rglob("*.co"))
    yield f"AITER's binaries: {len(statuses)} of {totals.total():,} judged, in the emulator (see --choices)"
    for family in sorted({_family(path, root) for path in statuses}):
        counts = Counter(status for path, status in statuses.items() if _family(path, root) == family)
        defects = f", {counts['known']} with a known defect" if counts["known"] else ""
        yield f"  {family:24}  {counts.total()} of {totals[family]}{defects}"


def choices() -> Iterator[str]:
    """Gives a line for each contract that pins a binary or a tile, and says which binaries are judged."""
    statuses = _statuses()
    for name, choice in every_choice().items():
        found = {statuses.get(path, "not judged") for path in choice.binaries}
        status = next((each for each in ("not judged", "known", "pass") if each in found), "Triton tile")
        yield f"{status:11}  {name}"


def _statuses() -> dict[Path, str]:
    """Gives the verdict on record for each installed binary. A known defect outweighs a pass."""
    root, rows = shipped("hsa"), sorted(read_judged(), key=lambda row: row.status == "known")
    paths = ((root / row.binary, row) for row in rows)
    return {path: row.status for path, row in paths if path.is_file() and digest(path) == row.sha256}


def _family(binary: Path, root: Path) -> str:
    return "/".join(binary.parent.relative_to(root).parts[:2])

"""The bounded sample of calls that all the processes of one recording share."""

import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

VARIABLE = "KERNELPROOF_RECORDING"  # holds a Recording, as JSON
_noted: set[tuple[str, str]] = set()


class SampledCall(NamedTuple):
    """What the sample knows of a call, by which it decides whether to keep it."""

    layout: str  # equal for calls with the same shapes, strides, dtypes and flags
    family: str  # equal for layouts whose sizes lie between the same powers of two
    rank: float  # random, from 0 to 1; among calls that are alike, the lowest stay
    size: int  # in bytes
    number: int = 0  # of its file


@dataclass(frozen=True)
class Recording:
    """One run of `kernelproof record`."""

    target: str  # MODULE:FUNCTION, or FILE.py:FUNCTION with a real path
    out: str
    prefix: str  # of the names of its files, which no other recording shares
    scratch: str  # a folder for the lock, the list of saved calls and the notes
    most_calls: int
    most_bytes: int

    @property
    def partial(self) -> Path:
        """Gives the file that is being written."""
        return Path(self.out, f".{self.prefix}.partial")

    def wants(self, call: SampledCall) -> bool:
        """Says whether the call would enter the sample as that is now."""
        return self._sample_with(call, self._held()) is not None

    def offer(self, call: SampledCall, content: bytes) -> None:
        """Saves the call if it is wanted, and removes those that it displaces."""
        with self._locked():
            held = self._held()
            call = call._replace(size=len(content), number=held[-1].number + 1 if held else 1)
            if (kept := self._sample_with(call, held)) is None:
                return
            listing = Path(self.scratch, "held.partial")
            try:
                # All that needs room comes first, so that a full disk costs no call that was saved.
                self.partial.write_bytes(content)
                listing.write_text(json.dumps(kept))
                for displaced in set(held) - set(kept):
                    self._path(displaced).unlink(missing_ok=True)
                listing.replace(listing.with_suffix(".json"))
                self.partial.replace(self._path(call))
            finally:
                self.partial.unlink(missing_ok=True)

    def note(self, kind: str, text: str = "") -> None:
        """Tells `kernelproof record` how far this process got, or why it left a call out."""
        if (kind, text) not in _noted:
            _noted.add((kind, text))
            with suppress(OSError), Path(self.scratch, "notes").open("a") as notes:
                notes.write(f"{kind} {ascii(text)[1:-1]}\n")

    def notes(self, kind: str) -> list[str]:
        """Gives the distinct notes of one kind, from all processes."""
        lines = (line.partition(" ") for line in Path(self.scratch, "notes").read_text().splitlines())
        return list(dict.fromkeys(text for its_kind, _, text in lines if its_kind == kind))

    def _sample_with(self, call: SampledCall, held: list[SampledCall]) -> list[SampledCall] | None:
        """Gives the sample after the call has entered it, or None if the call is among the first to go."""
        kept = [*held, call]
        while (over_size := sum(each.size for each in kept) > self.most_bytes) or len(kept) > self.most_calls:
            if (dropped := _most_expendable(kept, over_size)) is call:
                return None
            kept.remove(dropped)
        return kept

    def _held(self) -> list[SampledCall]:
        return [SampledCall(*each) for each in json.loads(Path(self.scratch, "held.json").read_text())]

    def _path(self, call: SampledCall) -> Path:
        return Path(self.out, f"{self.prefix}-{call.number:04d}.safetensors")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = os.open(self.scratch, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile
            os.close(lock)


def _most_expendable(calls: list[SampledCall], over_size: bool) -> SampledCall:
    """Picks the call to drop: one of the commonest layout, and then of the commonest family.

    Where bytes are short, it is the largest of those, to the nearest 64 KiB. The ranks decide the rest.
    """
    layouts, families = Counter(each.layout for each in calls), Counter(each.family for each in calls)
    return max(
        reversed(calls),
        key=lambda each: (
            layouts[each.layout],
            families[each.family],
            over_size and each.size >> 16,
            each.rank,
        ),
    )

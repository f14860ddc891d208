"""Counts and sizes in words."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_in_words(size: float) -> str:
    number, unit = (size / 2**30, "GiB") if size >= 1000 << 20 else (size / 2**20, "MiB")
    return f"{number:{',.0f' if number >= 100 else '.3g'}} {unit}"

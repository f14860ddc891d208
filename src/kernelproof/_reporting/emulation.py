"""The notes that say which kernels ran in the emulator, and not on hardware."""

from kernelproof._model.result import Result


def emulation_notes(results: list[Result]) -> list[str]:
    unpinned: dict[tuple[str, str], set[str]] = {}
    for result in results:
        if result.emulated and result.count("pass", "fail", "error"):
            unpinned.setdefault((result.kernel, result.emulated), set()).update(result.unpinned)
    return [
        f"{kernel} was emulated as {architecture} machine code, and did not run on AMD hardware."
        + (f" No hardware evidence pins the rounding of {', '.join(sorted(names))}." if names else "")
        for (kernel, architecture), names in unpinned.items()
    ]

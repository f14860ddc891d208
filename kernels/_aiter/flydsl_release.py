"""Which FlyDSL is installed, and whether it can compile AITER's Kimi-K3 kernels."""

import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

NEEDED = "0.2.4"  # later ones lack modules that these kernels import


def installed() -> str | None:
    """Gives the release that `import flydsl` would give, which is found without running it."""
    spec = find_spec("flydsl")
    if spec is None or spec.origin is None:
        return None
    origin = Path(spec.origin)
    if stated := re.search(r"^__version__ = ['\"]([^'\"+]+)", origin.read_text(), re.M):
        return stated[1]
    beside = metadata.distributions(name="flydsl", path=[str(origin.parents[1])])
    return next((each.version.split("+")[0] for each in beside), "an unknown version")


def obstacle() -> str | None:
    """Says why the installed FlyDSL cannot compile the kernels, or gives None if it can."""
    if (version := installed()) is None:
        return f"no FlyDSL: pip install flydsl=={NEEDED}"
    if version != NEEDED:
        return f"wrong FlyDSL: these kernels need {NEEDED}, not {version}: pip install flydsl=={NEEDED}"
    return None

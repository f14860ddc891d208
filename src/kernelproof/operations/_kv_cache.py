"""What the operations on a paged cache share."""

import math

import numpy as np

from kernelproof.oracles._formats import F64, FORMATS, Format

from . import _formula as kp
from ._operation import Arguments

CACHES = dict.fromkeys(
    ("k_cache", "v_cache"), kp.activations("blocks", "block_size", "kv_heads", "head_size", dtype="fp8")
)
REQUESTS = {
    "block_table": kp.indices("requests", "pages", below="blocks"),
    "seq_lens": kp.indices("requests", below=("pages", "block_size")),
    "query_start": kp.indices("starts", below="tokens"),
}
SLOTS = kp.indices("tokens", below=("blocks", "block_size"), skip=True, dtype="int64")
SCALE = kp.number(2.0**-126, 2.0**126)
SCALES = dict.fromkeys(("k_scale", "v_scale"), SCALE)


def scales_from_amax(k: np.ndarray, v: np.ndarray, fmt: Format) -> tuple[float, float]:
    """Gives the scales of k and v. They are not float32 values, and are unequal so that a swap shows."""
    k_scale, v_scale = ((float(np.abs(x.astype(F64)).max()) or 1.0) / fmt.max for x in (k, v))
    return k_scale, v_scale * (1.3 if math.isclose(k_scale, v_scale, rel_tol=0.1) else 1.0)


def _as_e5m2(arguments: Arguments) -> Arguments:
    caches = (name for name in arguments if name.endswith("_cache"))
    return arguments | {name: arguments[name].view(FORMATS["e5m2"].dtype) for name in caches}


REFUSALS = {"e5m2": _as_e5m2}

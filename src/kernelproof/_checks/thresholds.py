"""Holding figures to a contract's limits."""

from kernelproof._model.result import Finding

_NAMES = {
    "rrmse": "RRMSE",
    "nmse": "NMSE",
    "cosine": "cosine",
    "snr_db": "SNR in dB",
    "code_distance": "distance in codes",
    "weight_rrmse": "RRMSE of the weights",
}


def breaches(figures: dict[str, float], limits: dict[str, float], section: str) -> list[Finding]:
    """Gives a finding for each figure that is not within its limit, so that NaN never passes."""
    found = []
    for key, limit in limits.items():
        side, _, name = key.partition("_")
        if name and not (figures[name] <= limit if side == "max" else figures[name] >= limit):
            digits = 10 if name == "cosine" else 4
            message = f"{_NAMES[name]} is {figures[name]:.{digits}g}, the limit is {limit:.10g}"
            found.append(Finding(f"{section}.{key}", message, figures[name], limit))
    if (pair := tolerance(limits)) and not (ratio := figures["tolerance_ratio"]) <= 1:
        message = (
            f"an error is {ratio:.4g} times what rtol {pair[0]:g} and atol {pair[1]:g} allow, the limit is 1"
        )
        found.append(Finding(f"{section}.rtol", message, ratio, 1.0))
    return found


def by_figure(limits: dict[str, float]) -> dict[str, float]:
    """Gives a contract's limits under the names of the figures that they bound."""
    return {
        key.partition("_")[2] or "tolerance_ratio": limit if "_" in key else 1.0
        for key, limit in limits.items()
    }


def tolerance(limits: dict[str, float]) -> tuple[float, float] | None:
    """Gives rtol and atol, if the limits have either."""
    return (limits.get("rtol", 0.0), limits.get("atol", 0.0)) if limits.keys() & {"rtol", "atol"} else None

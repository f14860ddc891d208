"""Results as strict JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

from kernelproof._model.result import Result

from .clues import clues

FORMAT = 1


def to_json(results: list[Result], notices: list[str], **more: object) -> str:
    content = {"format": FORMAT, **more, "notices": notices, "results": list(map(_result, results))}
    return json.dumps(_strict(content), indent=1, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    fields = asdict(result)
    cases = fields.pop("cases")
    worst = {
        kind: {name: asdict(each) for name, each in result.worst(kind).items()}
        for kind in ("implementation", "quantization", "envelope")
    }
    return fields | {
        "verdict": result.verdict,
        "known": result.known,
        "unchecked": result.unchecked,
        "ran_on": result.ran_on,
        "emulated": result.emulated,
        "unpinned": result.unpinned,
        "scale_rules": result.scale_rules,
        "clues": clues(result),
        "worst": worst,
        "cases": cases,
    }


def _strict(value: Any) -> Any:
    """Turns NaN and infinity into null, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

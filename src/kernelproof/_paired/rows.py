"""The rows of a file that lm-eval's --log_samples wrote, without their bulk."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelproof._errors import InputError
from kernelproof._text_files import parse_json, read_lines

_MOST_BYTES = 4 << 30
_MOST_LINES = 2_000_000
_DOCUMENT = ("doc_hash", "doc", "target_hash", "target")
PROMPT = ("prompt_hash", "arguments")
_NOT_METRICS = {*_DOCUMENT, *PROMPT, "doc_id", "filter", "metrics", "resps", "filtered_resps"}
_NO_ANSWER = ("[invalid]", "")  # what lm-eval's filters give when they find none, and a silent model
_HINT = "paired reads the samples_TASK_DATE.jsonl that lm_eval --log_samples writes"


@dataclass(frozen=True, slots=True)
class AnswerChoice:
    likelihood: float
    text: str
    unconditional: bool  # asked with no context, for acc_mutual_info


@dataclass(frozen=True, slots=True)
class LogRow:
    line: int
    doc_id: int
    filter: str
    metrics: dict[str, Any]
    document: dict[str, bytes]  # a digest of each key that says what was asked
    prompt: dict[str, bytes]  # and how
    response: bytes | tuple[AnswerChoice, ...]
    invalid: bool

    def answer(self, metric: str) -> bytes | int:
        """Gives what the model said, or the choice that this metric takes it to have made."""
        if isinstance(self.response, bytes):
            return self.response
        choices, half = self.response, len(self.response) // 2
        values = [choice.likelihood for choice in choices]
        if not choices[0].unconditional and all(choice.unconditional for choice in choices[half:]):
            alone = values[half:] if metric == "acc_mutual_info" else [0.0] * half
            values = [value - other for value, other in zip(values, alone, strict=False)]
        if metric in ("acc_norm", "acc_bytes"):
            # lm-eval measures a choice without the space that it puts before each.
            delimiter = all(choice.text.startswith(" ") for choice in choices)
            texts = [c.text if metric == "acc_norm" else c.text.encode(errors="replace") for c in choices]
            values = [v / max(len(text) - delimiter, 1) for v, text in zip(values, texts, strict=False)]
        return max(range(len(values)), key=lambda i: math.inf if math.isnan(values[i]) else values[i])


def read_rows(path: Path) -> list[LogRow]:
    rows: list[LogRow] = []
    for number, line in read_lines(path, _MOST_BYTES):
        if number > _MOST_LINES:
            raise InputError(f"{path}: longer than the limit of {_MOST_LINES:,} lines")
        if line.strip() in ("{", "["):
            raise InputError(f"{path}: line {number}: this is not one JSON object to a line; {_HINT}")
        if line.strip():
            where = f"{path}: line {number}"
            rows.append(_row(parse_json(line.strip(), where), number, where))
    if not rows:
        raise InputError(f"{path} is empty; {_HINT}")
    return rows


def _row(content: Any, line: int, where: str) -> LogRow:
    if not isinstance(content, dict) or "doc_id" not in content:
        raise InputError(f"{where}: not an object with a doc_id; {_HINT}")
    doc_id, name, listed = content["doc_id"], content.get("filter", "none"), content.get("metrics", [])
    if not (type(doc_id) is int or (type(doc_id) is float and doc_id.is_integer())):
        raise InputError(f"{where}: doc_id should be a whole number, not {doc_id!r:.60}")
    if not isinstance(name, str):
        raise InputError(f"{where}: filter should be a name, not {name!r:.60}")
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise InputError(f"{where}: metrics should be a list of names, not {listed!r:.60}")
    names = listed or [key for key in content if key not in _NOT_METRICS]
    responses = content.get("filtered_resps")
    if not isinstance(responses, list) or not responses:  # invalid responses could not be counted
        raise InputError(f"{where}: filtered_resps should be a list of responses, not {responses!r:.60}")
    return LogRow(
        line,
        int(doc_id),
        name,
        {key: content[key] for key in names if key in content},
        {key: _digest(content[key]) for key in _DOCUMENT if key in content},
        {key: _digest(content[key]) for key in PROMPT if key in content},
        *_response(responses, content.get("arguments")),
    )


def _response(responses: list[Any], arguments: Any) -> tuple[bytes | tuple[AnswerChoice, ...], bool]:
    likelihoods = [each for each in map(_likelihood, responses) if each is not None]
    if len(likelihoods) < len(responses):
        return _digest(responses), _is_no_answer(responses)
    # A kernel that gives NaN still scores by chance, since lm-eval's argmax then takes the first NaN.
    invalid = any(map(math.isnan, likelihoods)) or not math.isfinite(max(likelihoods))
    if len(likelihoods) == 1:  # no choice: the answer is whether greedy decoding gives the target
        return _digest(str(responses[0][1])), invalid
    return tuple(_choice(each, arguments, i) for i, each in enumerate(likelihoods)), invalid


def _choice(likelihood: float, arguments: Any, index: int) -> AnswerChoice:
    request = arguments.get(f"gen_args_{index}") if isinstance(arguments, dict) else None
    request = request if isinstance(request, dict) else {}
    return AnswerChoice(likelihood, str(request.get("arg_1", "")), request.get("arg_0") == "")


def _likelihood(response: Any) -> float | None:
    """Reads a log-likelihood, which lm-eval writes as a string beside whether it is greedy."""
    if isinstance(response, list) and len(response) == 2 and str(response[1]) in ("True", "False"):
        try:
            return float(str(response[0]))
        except ValueError:
            pass
    return None


def _is_no_answer(response: Any) -> bool:
    if isinstance(response, list):
        return all(map(_is_no_answer, response))
    return response is None or str(response).strip() in _NO_ANSWER


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()

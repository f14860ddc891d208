"""The logs in lm_eval/ are as lm-eval wrote them; make.sh there says how. Larger ones repeat their rows."""

import json
import math
import random
from pathlib import Path

import pytest

from kernelproof._errors import InputError
from kernelproof._paired.gate import compare
from kernelproof._paired.limits import load_limits
from kernelproof._paired.logs import read_log
from support.running import kernelproof, read_strict_json

REAL = Path(__file__).with_name("lm_eval")
SUMS, CUT_SHORT = REAL / "sums-float32.jsonl", REAL / "sums-cut-short.jsonl"
CHOICES = REAL / "choices-float32.jsonl"


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def sums(outcomes):
    """A row for each of "r" (right), "w" (wrong) and "i" (invalid)."""
    row, answers = rows_of(SUMS)[0], {"r": "3", "w": "4", "i": "[invalid]"}
    return [
        row | {"doc_id": i, "filtered_resps": [answers[each]], "exact_match": float(each == "r")}
        for i, each in enumerate(outcomes)
    ]


def save(path, content):
    if isinstance(content, Path):
        return content
    rows = sums(content) if isinstance(content, str) else content
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return path


@pytest.fixture
def gate(tmp_path):
    def run(control, candidate, limits=None, filter_name=None, metric=None):
        (tmp_path / "limits.toml").write_text(limits or "")
        paths = save(tmp_path / "control.jsonl", control), save(tmp_path / "candidate.jsonl", candidate)
        return compare(*paths, load_limits(limits and tmp_path / "limits.toml"), filter_name, metric)

    return run


@pytest.mark.parametrize(
    ("pairs", "scores", "wins", "losses", "p", "verdict", "status"),
    [
        (1319, (1273, 1279), 14, 8, 0.2863, "no-difference", 0),
        (1319, (1277, 1273), 8, 12, 0.5034, "no-difference", 0),
        (100, (100, 100), 0, 0, 1, "no-difference", 0),
        (100, (90, 84), 0, 6, 0.03125, "regression", 1),
        (100, (84, 90), 6, 0, 0.03125, "improvement", 0),
    ],
)
def test_known_values(gate, pairs, scores, wins, losses, p, verdict, status):
    both = "r" * (scores[0] - losses)
    control, candidate = both + "w" * wins + "r" * losses, both + "r" * wins
    result = gate(control.ljust(pairs, "w"), candidate.ljust(pairs, "w"))
    assert (result.control.correct, result.candidate.correct) == scores
    assert (result.pairs, result.wins, result.losses) == (pairs, wins, losses)
    assert (result.verdict, result.status, result.p_value) == (verdict, status, pytest.approx(p, abs=5e-5))
    assert result.interval[0] < result.difference == (wins - losses) / pairs < result.interval[1]


@pytest.mark.parametrize(
    ("control", "candidate", "cause"),
    [
        ("www", "rr" + "w" * 98, "min_control_accuracy"),
        ("rr" + "w" * 98, "r" * 100, "min_control_accuracy"),
        ("r" * 49 + "i" * 51, "r" * 100, "max_control_invalid"),
        ("iii", "", "max_control_invalid"),
    ],
)
def test_a_broken_control_is_judged_first(gate, control, candidate, cause):
    result = gate(control, candidate)
    assert (result.verdict, result.status) == ("invalid-control", 3) and cause in result.reason
    assert result.candidate is result.p_value is result.interval is None


def test_limits_are_declared(gate):
    assert gate("r" * 20 + "w" * 30 + "i" * 50, "r" * 20 + "w" * 80).status == 0  # on both limits
    assert gate("rrrw", "rrrw", "min_control_accuracy = 0.9").verdict == "invalid-control"
    assert gate("rrri", "rrrw", "max_control_invalid = 0").verdict == "invalid-control"
    assert gate("r" * 20, "r" * 14 + "w" * 6, "alpha = 0.01").verdict == "no-difference"
    for text, cause in (
        ("alpah = 0.1", "did you mean alpha"),
        ("alpha = nan", "alpha"),
        ("max_drop = 2", "1"),
    ):
        with pytest.raises(InputError, match=rf"limits\.toml: .*{cause}"):
            gate("r", "r", text)
    with pytest.raises(InputError, match="declares no limit"):
        gate("r", "r", "# nothing")


def test_too_few_documents_are_no_pass_for_a_broken_candidate_or_a_declared_margin(gate):
    for result in (gate("rrrr", "iiii"), gate("r" * 100, "r" * 100, "max_drop = 0.02")):
        assert (result.verdict, result.conclusive, result.status) == ("no-difference", False, 3)
    assert gate("r" * 200, "r" * 200, "max_drop = 0.02").status == 0


def test_by_default_a_drop_of_five_points_must_be_ruled_out(gate):
    result = gate("r" * 32 + "w" * 8, "r" * 27 + "w" * 13)
    assert (result.verdict, result.conclusive, result.status) == ("no-difference", False, 3)
    assert f"about {result.documents_needed} documents would settle it" in result.reason
    assert gate("r" * 72, "r" * 72).documents_needed == 73
    assert (gate("r" * 73, "r" * 73).status, gate("r" * 73, "r" * 73).documents_needed) == (0, None)


@pytest.mark.parametrize(("wins", "losses", "status"), [(0, 5, 1), (3, 3, 0), (3, 2, 0), (3, 5, 1)])
def test_as_many_documents_as_it_asks_for_do_settle_it(gate, wins, losses, status):
    def repeated(times):
        both = "r" * (40 - wins - losses)
        return gate((both + "w" * wins + "r" * losses) * times, (both + "r" * wins + "w" * losses) * times)

    times = repeated(1).documents_needed / 40
    assert (repeated(round(0.75 * times)).status, repeated(math.ceil(times)).status) == (3, status)


def test_no_number_of_documents_rules_out_every_drop(gate):
    result = gate("r" * 100, "r" * 100, "max_drop = 0")
    assert (result.status, result.documents_needed) == (3, None) and "would not settle" in result.reason


def test_an_improvement_is_no_pass_for_a_broken_candidate(gate):
    result = gate("r" * 25 + "w" * 75, "r" * 40 + "i" * 60)
    assert (result.verdict, result.conclusive, result.status) == ("improvement", False, 3)


def test_an_answer_may_change_and_stay_wrong(gate):
    result = gate("rrrww", "rrwiw")
    assert (result.changed_answers, result.lost, result.candidate.invalid) == (2, [2], 1)


def test_scores_are_those_that_lm_eval_printed(gate):
    same = gate(SUMS, REAL / "sums-bfloat16.jsonl")
    assert (same.verdict, same.pairs, same.changed_answers, same.changed_prompts) == (
        "no-difference",
        10,
        0,
        0,
    )
    strict, flexible = gate(SUMS, CUT_SHORT), gate(SUMS, CUT_SHORT, filter_name="flexible-extract")
    assert (strict.filter, strict.verdict, strict.candidate.invalid) == ("strict-match", "regression", 10)
    assert (flexible.candidate.accuracy, flexible.losses, flexible.candidate.invalid) == (0.8, 2, 0)
    assert gate(CUT_SHORT, SUMS).verdict == "invalid-control"


def test_other_prompts_are_noticed_or_refused(gate):
    assert "10 documents had other prompts" in gate(SUMS, CUT_SHORT).notices[-1]
    with pytest.raises(InputError, match="same_prompts"):
        gate(SUMS, CUT_SHORT, "same_prompts = true")


def without(*keys):
    return [{key: value for key, value in row.items() if key not in keys} for row in rows_of(SUMS)]


@pytest.mark.parametrize("keys", [("prompt_hash",), ("arguments",), ("prompt_hash", "arguments")])
def test_prompts_that_cannot_be_compared_are_not_the_same(gate, keys):
    for logs in ((SUMS, without(*keys)), (without(*keys), SUMS), (without(*keys), without(*keys))):
        with pytest.raises(InputError, match=f"line 1: document 0 has no {keys[0]}.*same_prompts"):
            gate(*logs, "same_prompts = true")
        assert gate(*logs).pairs == 10
    assert gate(SUMS, SUMS, "same_prompts = true").pairs == 10


@pytest.mark.parametrize("key", ["doc", "target"])
def test_a_document_or_target_in_only_one_log_is_an_error(gate, key):
    bare = without(key, f"{key}_hash")
    for logs in ((SUMS, bare), (bare, SUMS), (without(key), without(f"{key}_hash"))):
        with pytest.raises(InputError, match=f"document 0 cannot be compared.* {key}"):
            gate(*logs)
    assert gate(SUMS, without(key)).pairs == gate(bare, bare).pairs == 10


def test_a_rise_in_invalid_responses_is_no_pass_even_if_they_score(gate):
    def choices(broken):
        return [
            {"doc_id": i, "acc": 1.0, "filtered_resps": [["nan" if i < broken else "-1", "False"]] * 2}
            for i in range(100)
        ]

    result = gate(choices(0), choices(45))
    assert (result.verdict, result.status) == ("no-difference", 3) and "from 0 to 45" in result.reason
    assert gate(choices(45), choices(0)).status == gate(choices(10), choices(13)).status == 0
    result = gate("r" * 50 + "w" * 50, "r" * 70 + "i" * 30)
    assert (result.verdict, result.status) == ("improvement", 3)


@pytest.mark.parametrize("metric", ["acc", "acc_norm"])
def test_the_choice_that_we_read_is_the_one_that_lm_eval_scored(gate, metric):
    log = read_log(CHOICES, None, metric)
    for row in rows_of(CHOICES):
        assert (log.rows[row["doc_id"]].answer(metric) == int(row["target"])) == row[metric]
    result = gate(CHOICES, REAL / "choices-bfloat16.jsonl", metric=metric)
    assert (result.filter, result.candidate.accuracy, result.changed_answers) == ("none", 0.3, 0)


def test_nan_likelihoods_are_invalid_though_they_score_by_chance(gate):
    broken = [row | {"filtered_resps": [["nan", "False"]] * 3} for row in rows_of(CHOICES)]
    assert gate(broken, CHOICES).verdict == "invalid-control"
    result = gate(CHOICES, broken)
    assert (result.metric, result.candidate.invalid, result.status) == ("acc", 10, 3)


@pytest.mark.parametrize(
    ("yes", "no"), [(True, False), (1, 0), ("True", "False"), ("1.0", "0.0"), ("1", "0")]
)
def test_each_way_that_lm_eval_writes_an_outcome(gate, yes, no):
    rows = [row | {"metrics": ["ok"], "ok": yes if row["exact_match"] else no} for row in sums("rrw")]
    assert gate(rows, rows).control.correct == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_neither_the_order_of_rows_nor_the_way_of_saving_matters(gate, tmp_path, encoding):
    lines = CUT_SHORT.read_bytes().decode().splitlines()
    random.Random(0).shuffle(lines)
    (path := tmp_path / "résultat du jour.jsonl").write_bytes("\r\n \r\n".join(["", *lines]).encode(encoding))
    result, clean = (gate(SUMS, each, filter_name="flexible-extract") for each in (path, CUT_SHORT))
    assert (result.lost, result.changed_answers, result.interval) == (clean.lost, 2, clean.interval)


def changed(**keys):
    return lambda rows: [rows[0] | keys, *rows[1:]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda rows: [row for row in rows if row["doc_id"] != 4], "document 4 is missing from"),
        (lambda rows: [*rows, rows[0] | {"doc_id": 10}], "document 10 is missing from"),
        (lambda rows: rows[1:], "document 0 is missing under the filter 'strict-match'"),
        (lambda rows: [*rows, rows[2]], "document 2 is repeated .* lines 3 and 21"),
        (lambda rows: [], "is empty"),
        (lambda rows: [rows], "line 1: not an object with a doc_id"),
        (changed(doc_hash="0"), "document 0 is different .* doc_hash"),
        (changed(doc={"question": "?"}), "document 0 is different .* doc "),
        (changed(target="7"), "document 0 is different .* target"),
        (changed(doc_id=None), "line 1: doc_id"),
        (changed(filter=[]), "line 1: filter"),
        (changed(metrics=[{}]), "line 1: metrics"),
        (changed(metrics=["f1"]), "line 1: .* no value"),
        (changed(filtered_resps=None), "line 1: filtered_resps"),
        *((changed(exact_match=each), "line 1: .* 0 or 1") for each in (0.5, float("nan"), None, [1, 0], 2)),
    ],
)
def test_a_damaged_log_is_an_error_on_either_side(gate, damage, cause):
    for logs in ((SUMS, damage(rows_of(SUMS))), (damage(rows_of(SUMS)), SUMS)):
        with pytest.raises(InputError, match=cause):
            gate(*logs)


def test_a_filter_or_metric_is_never_guessed(gate):
    renamed = [row | {"filter": row["filter"][:4]} for row in rows_of(SUMS)]
    with pytest.raises(InputError, match="'flex', 'stri'; choose one with --filter"):
        gate(renamed, renamed)
    with pytest.raises(InputError, match="no filter 'strict-match'; it has 'flexible-extract'"):
        gate(SUMS, rows_of(SUMS)[10:])
    with pytest.raises(InputError, match="no metric 'f1'; it has 'acc', 'acc_norm'"):
        gate(CHOICES, CHOICES, metric="f1")
    with pytest.raises(InputError, match=r"'perplexity' = -8\.41.* 0 or 1"):
        gate(REAL / "likelihood-float32.jsonl", SUMS, metric="perplexity")


@pytest.mark.parametrize(
    ("logs", "status", "verdict"),
    [
        (("r" * 80, "r" * 80), 0, "no-difference"),
        ((SUMS, SUMS), 3, "no-difference (inconclusive)"),
        ((SUMS, CUT_SHORT), 1, "regression"),
        ((CUT_SHORT, SUMS), 3, "invalid-control"),
    ],
)
def test_the_command(tmp_path, logs, status, verdict):
    logs = [save(tmp_path / f"{i}.jsonl", log) for i, log in enumerate(logs)]
    done = kernelproof("paired", *logs, "--json", "out.json", cwd=tmp_path)
    assert done.returncode == status and "strict-match" in done.stdout and f"\n{verdict}: " in done.stdout
    written = read_strict_json(tmp_path / "out.json")
    assert written["verdict"] == verdict.split()[0]
    assert set(written) >= set(read_strict_json(Path(__file__).with_name("format-1.json")))


def test_the_command_keeps_its_inputs(tmp_path):
    before = save(tmp_path / "log.jsonl", "rr").read_bytes()
    done = kernelproof("paired", "log.jsonl", "log.jsonl", "--json", "log.jsonl", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), (tmp_path / "log.jsonl").read_bytes()) == (2, 1, before)


def test_bad_input_leaves_no_earlier_verdict(tmp_path):
    log = save(tmp_path / "log.jsonl", "r" * 80)
    for candidate, status in ((log, 0), ("missing.jsonl", 2)):
        done = kernelproof("paired", log, candidate, "--json", "out.json", cwd=tmp_path)
        assert (done.returncode, (tmp_path / "out.json").exists()) == (status, status == 0)

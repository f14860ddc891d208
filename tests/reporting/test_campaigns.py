"""From real campaign runs to their reports, as a user goes."""

import json
import re
import subprocess
import sys
from pathlib import Path

from support.campaigns import SOUND, TOO_ROUNDED, start, steered_kernel, wait_for
from support.checkpoints import llama, save_sharded
from support.reports import all_formats
from support.running import ROOT, kernelproof, small_contract


def nightly(folder, kernel):
    bank = save_sharded(folder / "model", llama(), {"model_type": "llama"})
    contract = small_contract(folder, "gemm_row", shapes="{ m = 3 }")
    return ["nightly", "--store", "store.db", "--contract", contract, "--kernel", kernel, "--bank", bank]


def test_a_planted_regression_is_at_the_top_and_its_repair_is_told(tmp_path):
    arguments, reports = nightly(tmp_path, "mine.py:gemm_row"), []
    for number, body in enumerate((SOUND, TOO_ROUNDED, SOUND)):
        (tmp_path / "mine.py").write_text(f"def gemm_row(x, weight, scale):\n{body}")
        run = kernelproof("campaign", *arguments, "--device", "cpu", "--run-id", number, cwd=tmp_path)
        status, out = all_formats(tmp_path / "store.db")
        assert status == run.returncode == number % 2, run.stdout + run.stderr
        reports.append(out)
    first, broken, repaired = (json.loads(out["json"]) for out in reports)
    assert [change["kind"] for change in broken["changes"]] == ["new-failure", "kernel"]
    assert "`kp.dequantize(weight, scale)` is rounded to bf16" in broken["changes"][0]["message"]
    assert [change["kind"] for change in repaired["changes"]] == ["fixed", "kernel"]
    assert [each["coverage"][0]["covered"] for each in (first, broken, repaired)] == [4, 8, 12]
    page = reports[1]["html"]
    assert "<h1>Failed: a new failure of small_gemm_row on mine.py:gemm_row</h1>" in page
    assert 'class="wrong"' in page and '<td class="x n"' in page
    assert "new failure" in reports[1]["markdown"].splitlines()[0]


def test_a_run_that_is_going_and_then_killed_is_unfinished(tmp_path):
    arguments = nightly(tmp_path, steered_kernel(tmp_path))
    (tmp_path / "gate").write_text("." * 12)
    with start(*arguments, "--device", "cpu", cwd=tmp_path) as process:
        try:
            wait_for(tmp_path / "waiting", process)
            going = all_formats(tmp_path / "store.db")
        finally:
            process.kill()
            (tmp_path / "gate").unlink()
    for status, out in (going, all_formats(tmp_path / "store.db")):
        counts = json.loads(out["json"])["counts"]
        assert status == 3 and counts["pass"] > 0 and counts["pending"] > 0


def test_the_manuals_cron_line_leaves_no_earlier_pass_when_the_campaign_cannot_start(tmp_path):
    (line,) = re.findall(r"^0 2 \* \* \* (.*)", (ROOT / "docs/campaigns.md").read_text(), re.MULTILINE)
    line = line.replace("/srv/kernels", str(tmp_path)).replace(r"\%", "%")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.kernelproof]\nbank = "synthetic"\n'
        f'kernels."mine.py:gemm_row" = ["{small_contract(tmp_path, "gemm_row")}"]'
    )
    for body, status in ((SOUND, 0), ("not Python", 2)):
        (tmp_path / "mine.py").write_text(f"def gemm_row(x, weight, scale):\n{body}")
        assert subprocess.run(line, shell=True).returncode == status, (tmp_path / "nightly.log").read_text()
        assert (tmp_path / "report.html").exists() == (status == 0)

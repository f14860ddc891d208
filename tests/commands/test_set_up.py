"""Set-up never replaces or hides a user's own builds."""

import runpy
import subprocess
import sys

import pytest

from support.running import ROOT

SET_UP = runpy.run_path(str(ROOT / "tools" / "set_up.py"))


def fake_torch(site, hip):
    (site / "torch").mkdir(parents=True)
    (site / "torch" / "__init__.py").touch()
    (site / "torch" / "version.py").write_text(f"hip: Optional[str] = {hip!r}\n")
    return str(site / "torch")


@pytest.mark.parametrize(
    ("hip", "present", "wanted"),
    [
        (None, [], ["triton", "amd-aiter"]),
        (None, ["triton"], ["amd-aiter"]),
        (None, ["triton", "aiter"], []),
        ("7.1", [], []),
    ],
)
def test_only_what_is_absent_is_installed_and_nothing_beside_rocm(tmp_path, hip, present, wanted):
    found = {"torch": fake_torch(tmp_path, hip)} | dict.fromkeys(present, "somewhere")
    missing = SET_UP["missing"](found)
    assert [each[-1].split("=")[0].rstrip(">") for each in missing] == wanted
    assert all("--no-deps" in each for each in missing if "aiter" in each[-1])


def test_torch_is_not_named_to_pip_but_torchao_is():
    assert [each.split("=")[0] for each in SET_UP["requirements"]() if "torch" in each] == ["torchao"]


def test_the_torch_of_a_host_that_is_itself_a_venv_stays_visible(tmp_path, monkeypatch):
    pythons = [tmp_path / name / "bin" / "python" for name in ("host", "ours")]
    for python in pythons:
        subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", python.parents[1]])
    monkeypatch.delenv("PYTHONPATH", raising=False)
    survey, link = SET_UP["survey"], SET_UP["link"]
    monkeypatch.setitem(link.__globals__, "PYTHON", pythons[1])
    theirs = fake_torch(tmp_path / survey(pythons[0])["own"], "7.1")
    link(survey(pythons[0]))
    assert survey(pythons[1])["found"] == {"torch": theirs}
    fake_torch(tmp_path / survey(pythons[1])["own"], None)
    with pytest.raises(SystemExit, match="would hide your torch"):
        link(survey(pythons[0]))

"""The last commit, installed from a wheel and from a git URL into environments outside the checkout."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.projects import make_project, run_pytest
from support.running import ROOT

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def commit():
    return run("git", "rev-parse", "HEAD", cwd=ROOT).strip()


@pytest.fixture(scope="module")
def built(tmp_path_factory, commit):
    """The tree, its sdist, a wheel from the tree and a wheel from the sdist."""
    folder = tmp_path_factory.mktemp("build")
    run("git", "clone", "--quiet", "--no-checkout", ROOT, "tree", cwd=folder)
    run("git", "checkout", "--quiet", commit, cwd=folder / "tree")
    run(sys.executable, "-m", "hatchling", "build", "-d", folder / "dist", cwd=folder / "tree")
    (sdist,), (wheel,) = folder.glob("dist/*.tar.gz"), folder.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", "again", sdist, cwd=folder)
    return folder / "tree", sdist, wheel, folder / "again" / wheel.name


def test_every_file_is_in_the_wheel_and_the_sdist_despite_the_symlinks(built):
    tree, sdist, *wheels = built
    wanted = {
        str(path.relative_to(tree / "src")): path.read_bytes()
        for folder, _, names in os.walk(tree / "src", followlinks=True)
        for path in (Path(folder, name) for name in names)
    }
    assert {"kernelproof/contracts/calibrations/sm_90.toml", "kernelproof/kernels/known_failures.toml"} < set(
        wanted
    )
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            assert {
                name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name
            } == wanted
    with tarfile.open(sdist) as archive:
        assert set(wanted) <= {each.name.partition("/src/")[2] for each in archive if each.isfile()}


def scratch_environment(folder):
    """It sees the packages that are installed here, apart from kernelproof and whatever a .pth file adds."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    (borrowed := folder / "borrowed").mkdir()
    sites = [Path(each) for each in sys.path if each.endswith("-packages") and os.path.isdir(each)]
    for entry in (entry for site in sites for entry in site.iterdir()):
        if "kernelproof" not in entry.name and not os.path.lexists(borrowed / entry.name):
            (borrowed / entry.name).symlink_to(entry)
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(str(borrowed))
    return folder / "venv" / "bin"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_both_commands_work_in_an_empty_project(tmp_path, built, commit, way):
    programs = scratch_environment(tmp_path)
    where = "import importlib.util as u; print(getattr(u.find_spec('kernelproof'), 'origin', 'nowhere'))"
    assert run(programs / "python", "-c", where, cwd=tmp_path) == "nowhere\n"
    source = built[2] if way == "wheel" else f"git+{built[0].as_uri()}@{commit}"
    run(programs / "python", "-m", "pip", "install", *OFFLINE, "--no-compile", source, cwd=tmp_path)
    assert run(programs / "python", "-c", where, cwd=tmp_path).startswith(str(programs.parent))

    project = make_project(tmp_path / "project", "sound")
    assert "All that ran holds: 1 pass" in run(programs / "kernelproof", "check", cwd=project)
    make_project(project, "sound", "doubled")
    done = run_pytest("-m", "contract", cwd=project, python=programs / "python", PYTHONPATH="")
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout, done.stdout

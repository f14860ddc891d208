"""Sets up `.venv` without replacing or hiding the torch, Triton or AITER of the Python that runs this."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
TORCH, AITER = "torch==2.13.0", "amd-aiter==0.1.7.post2.dev18"
NEED_TORCH = ("mmasim",)  # and nothing else that the tests use

# Finds packages without importing them: a broken build is still the user's own.
_SURVEY = """
import json, pathlib, site, sys, sysconfig
from importlib.util import find_spec
specs = {name: find_spec(name) for name in ("torch", "triton", "aiter")}
found = {name: str(pathlib.Path(spec.origin).parent) for name, spec in specs.items() if spec and spec.origin}
sites = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]
print(json.dumps({"found": found, "sites": sites, "own": sysconfig.get_path("purelib")}))
"""


def survey(python: Path | str) -> dict:
    return json.loads(subprocess.check_output([python, "-c", _SURVEY], cwd=ROOT / "tools"))


def is_rocm(torch_folder: str) -> bool:
    version = Path(torch_folder) / "version.py"
    lines = version.read_text().splitlines() if version.exists() else []
    return any(line.startswith("hip") and not line.rstrip().endswith("None") for line in lines)


def missing(found: dict[str, str]) -> list[list[str]]:
    """Gives pip's arguments for what is absent beside torch. ROCm's builds come with their image."""
    if is_rocm(found["torch"]) or sys.platform != "linux":
        return []
    wanted = {"triton": ["triton>=3.6"], "aiter": ["--no-deps", AITER]}
    return [arguments for name, arguments in wanted.items() if name not in found]


def link(host: dict) -> None:
    """Makes the host's packages visible. --system-site-packages would miss those of a host that is a venv."""
    own = Path(survey(PYTHON)["own"])
    lines = [f"import site; site.addsitedir({path!r})\n" for path in host["sites"] if Path(path) != own]
    if host["found"] and lines:
        (own / "host-packages.pth").write_text("".join(lines))
    seen = survey(PYTHON)["found"]
    for name, folder in host["found"].items():
        if name not in seen or not os.path.samefile(seen[name], folder):
            sys.exit(f"error: .venv would hide your {name} in {folder}; delete .venv and run make again")


def install(*arguments: str) -> None:
    what = " ".join(each for each in arguments if not each.startswith("--"))
    print(f"Installing into .venv: {what}", flush=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT):
        sys.exit(f"error: pip could not install {what}")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: kernelproof needs Python 3.11 or later; name one with `make PYTHON=...`")
    host = survey(sys.executable)
    if not (VENV / "bin" / "pip").exists():
        subprocess.check_call([sys.executable, "-m", "venv", VENV])
    link(host)
    inputs = (ROOT / "pyproject.toml").read_bytes() + Path(__file__).read_bytes() + bytes(ROOT)
    stamp, digest = VENV / "set-up", hashlib.sha256(inputs).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    if "torch" not in survey(PYTHON)["found"]:
        install(TORCH)
    for arguments in missing(survey(PYTHON)["found"]):
        install(*arguments)
    # Naming torch to pip would let it fetch another for a build that has no metadata, or an older version.
    bare = [each for each in requirements() if each.startswith(NEED_TORCH)]
    install(*(each for each in requirements() if each not in bare))
    install("--no-deps", *bare, "--editable", ".")
    stamp.write_text(digest)


def requirements() -> list[str]:
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["dev"]
    return [each for each in listed if not each.startswith("torch>")]


if __name__ == "__main__":
    main()

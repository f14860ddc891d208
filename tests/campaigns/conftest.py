import pytest

from kernelproof._campaigns import case_runner
from kernelproof._cli import app
from kernelproof.kernels._aiter import package
from support.campaigns import InProcess, steered_kernel
from support.running import small_contract


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a campaign of a small contract and a kernel that can be steered."""
    small_contract(tmp_path, "gemm_row")
    (tmp_path / "c.toml").write_text(
        f'contracts = ["small_gemm_row.toml"]\nkernels = ["{steered_kernel(tmp_path)}"]\n'
        'banks = ["synthetic"]\ndevice = "cpu"\n[budget]\ncases = 6\n'
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(folder, monkeypatch, capsys):
    """Runs a command, with a campaign's kernels in this process. Gives its exit status and output."""
    monkeypatch.setattr(case_runner, "in_watched_processes", InProcess)
    monkeypatch.setattr(package, "imported", dict)  # a worker would not have the AITER of earlier tests

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kernelproof", *map(str, arguments)])
        status = app(list(map(str, arguments)), standalone_mode=False) or 0
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def campaign(command):
    return lambda *arguments, store="s.db", file="c.toml": command(
        "campaign", file, "--store", store, *arguments
    )

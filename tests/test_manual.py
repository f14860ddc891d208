"""The manual's examples, page by page, in an empty folder.

A block whose first line is a comment with a file name is written to that file. In a `console` block, each
command must exit with 0, or with N if it ends in `# exit N`, and print the lines that follow it.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelproof import amd, formula, testing
from kernelproof._schema.contract_file import ContractFile
from kernelproof._schema.known_failures import KnownFailure
from kernelproof.kernels import dispatch
from support.running import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if "console" in dict(blocks(p))], ids=lambda p: p.stem)
def test_examples(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, text in blocks(page):
        if named := re.match(r"(?:#|//) ([\w./-]+\.\w+)\n", text):
            (tmp_path / named[1]).write_text(text)
        for example in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if language == "console" else ():
            command, *lines = example.splitlines()
            if command.startswith("clang") and not shutil.which(command.split()[0]) and not os.getenv("CI"):
                pytest.skip("the rest of the page needs Clang")
            done = subprocess.run(
                command,
                shell=True,
                cwd=tmp_path,
                env=environment,
                capture_output=True,
                text=True,
                timeout=900,
            )
            printed, status = done.stdout + done.stderr, re.search(r"# exit (\d)$", command)
            assert done.returncode == (int(status[1]) if status else 0), f"{command}\n{printed}"
            for line in lines:
                assert line.strip() in printed, f"{command}\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_worked_example_is_the_one_that_ships():
    (text,) = (text for _, text in blocks(ROOT / "docs" / "own-operations.md") if "# swiglu.py" in text)
    shown = text.partition("import torch")[2]
    assert (ROOT / "examples" / "swiglu.py").read_text().partition("import torch")[2] == shown


def test_every_key_and_public_name_is_shown_as_code():
    manual = [page for page in PAGES if page.stem != "CHANGELOG"]
    code = [text for page in manual for _, text in blocks(page)]
    code += [span for page in manual for span in re.findall(r"`[^`]+`", prose(page))]
    schemas = [table.model_json_schema() for table in (ContractFile, KnownFailure)]
    tables = [*schemas, *(each for schema in schemas for each in schema.get("$defs", {}).values())]
    names = {key for table in tables for key in table["properties"]} - {"choice"}  # which no user writes
    names |= {*formula.__all__, *testing.__all__, *amd.__all__, *dispatch.__all__}
    assert names - set(re.findall(r"\w+", " ".join(code))) == set()

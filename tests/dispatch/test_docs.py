import re
from pathlib import Path


def test_the_example_runs():
    page = Path(__file__).parents[2] / "docs" / "dispatch.md"
    (example,) = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    variables = {}
    exec(compile(example, page, "exec"), variables)
    variables["layer"](variables["hidden"])
    assert variables["layer"].last_path.kernel == "torch"

"""Counts that no run could get through are refused when the contract is read."""

import pytest

from kernelproof._errors import InputError
from kernelproof._schema.load import load_contract

MANY = ", ".join(f"{{ m = {m} }}" for m in range(1, 1002))


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("cases", "1000000000", "99999"),
        *((f"{kind}shapes", f"[{MANY}]", "1000") for kind in ("", "probe_", "large_", "interpreter_")),
    ],
    ids=lambda each: each[:20],
)
def test_a_count_past_its_limit_is_refused_with_that_limit(tmp_path, key, value, limit):
    (tmp_path / "c.toml").write_text(f'extends = "gemm_row"\n{key} = {value}\n')
    with pytest.raises(InputError, match=rf"c.toml: {key}: should .* {limit}\b"):
        load_contract(str(tmp_path / "c.toml"))

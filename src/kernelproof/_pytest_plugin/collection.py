"""The tests that a project gets without writing any, and where they appear."""

import sys
from collections.abc import Callable
from typing import Any

import pytest


def test_contract(check_contract: Callable[[], None]) -> None:
    check_contract()


def test_mutation(check_mutation: Callable[[], None]) -> None:
    check_mutation()


class DefaultTests(pytest.Module):
    """Collects the tests above under the project's pyproject.toml, whatever its `python_functions` is."""

    def __init__(self, *, wanted: Callable[[str], bool], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._wanted = wanted

    def _getobj(self) -> Any:
        return sys.modules[__name__]

    def funcnamefilter(self, name: str) -> bool:
        return name.startswith("test_") and self._wanted(name.removeprefix("test_"))

    def classnamefilter(self, name: str) -> bool:
        return False

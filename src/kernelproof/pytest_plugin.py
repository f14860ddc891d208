"""The pytest plugin. Nothing in this module is for importing.

A [tool.kernelproof] table loads it, and so does `-p kernelproof.pytest_plugin`. A test that takes the fixture
`check_contract` runs once for each contract and kernel, and one that takes `check_mutation` once for each
contract. Where no test takes them, the plugin brings its own.
"""

from collections.abc import Generator

import pytest

from kernelproof._pytest_plugin import options
from kernelproof._pytest_plugin.suite import Suite

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    options.register(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str], parser: pytest.Parser
) -> Generator[None, object, object]:
    """Expands the short options as the entry point does, which may be turned off."""
    try:
        return (yield)
    finally:
        options.expand(early_config, args, parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "contract: holds a kernel to a kernelproof contract")
    config.addinivalue_line(
        "markers", "mutation: runs faulty and sound kernels on a contract; only when selected"
    )
    config.pluginmanager.register(suite := Suite(config), "kernelproof-suite")
    asked = {name: config.getoption(options.PREFIX + name) for name in options.REPORTS}
    if outputs := {name: config.invocation_params.dir / path for name, path in asked.items() if path}:
        from kernelproof._pytest_plugin.reports import ReportWriter  # only now, since it imports NumPy

        config.pluginmanager.register(ReportWriter(config, suite, outputs), "kernelproof-reports")

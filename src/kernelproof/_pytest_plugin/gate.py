"""The entry point that pytest loads in every project. It adds nothing to one that does not ask for it."""

from collections.abc import Generator

import pytest

from kernelproof._pyproject import find_pyproject

from . import options

_PLUGIN = "kernelproof.pytest_plugin"


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str], parser: pytest.Parser
) -> Generator[None, object, object]:
    """Loads the plugin if it is asked for, once the first conftests have added the project's options."""
    try:
        return (yield)
    finally:
        if early_config.pluginmanager.has_plugin(_PLUGIN) or _is_asked_for(early_config, args, parser):
            early_config.pluginmanager.import_plugin(_PLUGIN)
            options.expand(early_config, args, parser)


def _is_asked_for(config: pytest.Config, args: list[str], parser: pytest.Parser) -> bool:
    if find_pyproject(config.invocation_params.dir) or find_pyproject(config.rootpath):
        return True
    # Or by a command line that pytest would otherwise reject.
    if options.mentions(getattr(config.known_args_namespace, "markexpr", ""), "contract"):
        named = {word.partition("=")[0] for word in options.lengthened(args, parser)}
        if named & {f"{options.PREFIX}kernel", f"{options.PREFIX}contract"}:
            return True
    return any(word.startswith(options.PREFIX) for word in args)

"""Choosing the config of each autotuned Triton kernel, so that all of them can be judged in turn."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest.mock import patch

from kernelproof._imports import once_imported


@dataclass
class ConfigChoice:
    """Makes every autotuner in one call take its config of this number, and records the configs taken."""

    number: int = 0
    tunes: bool = False  # the autotuner first tries configs on the operands, as it does at a new size
    most: int = 1  # the most configs that any of the autotuners had to choose from
    taken: dict[str, None] = field(default_factory=dict)

    def applied(self) -> AbstractContextManager[None]:
        return once_imported("triton.runtime.autotuner", self._applied)

    @contextmanager
    def _applied(self, module: ModuleType) -> Iterator[None]:
        run = module.Autotuner.run

        def choose(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if len(tuner.configs) < 2 or kwargs.get("warmup"):
                return run(tuner, *args, **kwargs)
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            return self._run(tuner, list(tuner.prune_configs(kwargs)), lambda: run(tuner, *args, **kwargs))

        with patch.object(module.Autotuner, "run", choose):
            yield

    def _run(self, tuner: Any, configs: list[Any], run: Callable[[], Any]) -> Any:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources, PTXASError

        self.most = max(self.most, len(configs))
        first = self.number % len(configs)
        for left, config in zip(
            reversed(range(len(configs))), configs[first:] + configs[:first], strict=True
        ):
            name = f"{tuner.base_fn.__name__}'s config ({_described(config)})"
            self.taken[name] = None
            settings = _tuning(config) if self.tunes and len(configs) > 1 else {"configs": [config]}
            try:
                with patch.multiple(tuner, create=True, **settings):
                    return run()
            # An autotuner skips a config that raises one of these.
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
                if not left:
                    raise
                del self.taken[name]
        raise AssertionError("an autotuner has at least one config")


def _tuning(config: Any) -> dict[str, Any]:
    """Gives the settings with which an autotuner tries one config twice, untimed, and then takes it."""
    return {
        "configs": [config, config],
        "cache": {},
        "cache_results": False,
        "do_bench": lambda call, quantiles: (call(), [0.0] * len(quantiles))[1],
    }


def _described(config: Any) -> str:
    settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in settings.items())

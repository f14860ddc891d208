"""The building blocks of an operation of your own. Only the names in `__all__` are public."""

from kernelproof.operations._formula import *  # noqa: F403
from kernelproof.operations._formula import __all__ as __all__

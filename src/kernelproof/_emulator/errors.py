"""The ways in which an emulated launch stops early."""


class EmulatorError(Exception):
    """A launch on the emulated GPU did not run to its end."""


class Unsupported(EmulatorError):
    """The code uses an instruction, a modifier or a mode that the emulator does not know."""


class Fault(EmulatorError):
    """The kernel did what would stop it on a GPU, such as a trap."""


class StrayAccess(Fault):
    """The kernel touched memory outside the tensors of its launch, which a GPU may well not notice."""


class Endless(EmulatorError):
    """The kernel did far more work than its tensors can account for."""

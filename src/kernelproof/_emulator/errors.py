"""The ways in which an emulated launch stops early."""


class EmulatorError(Exception):
    pass


class Unsupported(EmulatorError):
    """The code uses an instruction, a modifier or a mode that the emulator does not know."""


class Fault(EmulatorError):
    """The kernel touched memory that is not its own, or trapped."""


class Endless(EmulatorError):
    """The kernel did far more work than its tensors can account for."""

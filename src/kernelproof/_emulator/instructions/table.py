"""The table of instructions. A builder reads an instruction once, and gives the step that runs it."""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from ..syntax import Instruction
from ..waves import Waves


class Event(Enum):
    END = auto()
    BARRIER = auto()
    LOOP = auto()  # all the waves have branched backward


# A step gives None, an event, or the next address of each wave if they differ.
Step = Callable[[Waves], Event | np.ndarray | None]
Builder = Callable[[Instruction], Step]
BUILDERS: dict[str, Builder] = {}


def define(name: str, builder: Builder) -> None:
    assert name not in BUILDERS, name
    BUILDERS[name] = builder


def instruction(*names: str) -> Callable[[Builder], Builder]:
    """Registers the decorated builder under these names."""

    def register(builder: Builder) -> Builder:
        for name in names:
            define(name, builder)
        return builder

    return register

"""The stages that only the plugins of an Accelerate loop wrap."""

from enum import Enum, auto


class AccelerateStage(Enum):
    """A wrapper is called with `call` and the method's own arguments."""

    SAVE_STATE = auto()  # within SAVE_CHECKPOINT
    LOAD_STATE = auto()

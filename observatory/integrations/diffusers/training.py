"""diffusers' helpers for a script's own training loop."""

from typing import Any

from observatory.core.patching import Patches
from observatory.integrations.torch.script import timed_as


def hook(training_utils: Any, patches: Patches) -> None:
    patches.wrap_class(training_utils.EMAModel, "step", timed_as("optimizer"))

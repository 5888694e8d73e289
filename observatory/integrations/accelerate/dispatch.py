"""Hooks accelerate's `dispatch_model` and `cpu_offload`."""

from typing import Any

from observatory.core.patching import Patches
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import loads


def hook(big_modeling: Any, patches: Patches) -> None:
    """Through the functions that they call, since other libraries have imported those two by name already."""
    hooks = isolated_hooks("Watching dispatches", patches)
    for name in ("attach_align_device_hook_on_blocks", "attach_align_device_hook"):
        hooks.wrap(big_modeling, name, loads.around_dispatch, takes=1)

"""Hooks transformers' `from_pretrained` and its allocator warmup."""

from typing import Any

from observatory.core.patching import Patches
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import loads, warmup


def hook(modeling_utils: Any, patches: Patches) -> None:
    hooks = isolated_hooks(loads.TITLE, patches)
    hooks.wrap_class(modeling_utils.PreTrainedModel, "from_pretrained", loads.around_load, takes=1)
    if hasattr(modeling_utils, "caching_allocator_warmup"):  # from 4.50
        hooks = isolated_hooks(warmup.TITLE, patches)
        hooks.wrap(modeling_utils, "caching_allocator_warmup", warmup.around_warmup, takes=2)

"""install() and uninstall(): Observatory for all that a process does, with no other line."""

import sys

from observatory.core.patching import Patches
from observatory.core.settings import Settings
from observatory.runtime import installed

_HOOKS = (
    ("torch", "loading.moves:hook"),
    ("torch", "integrations.torch.loop:hook"),
    ("accelerate.hooks", "integrations.accelerate.offload_traffic:hook"),
    ("accelerate.big_modeling", "loading.loading:hook_dispatch"),
    ("transformers.modeling_utils", "loading.loading:hook_transformers"),
    ("transformers.trainer", "integrations.transformers.everywhere:hook"),
    ("diffusers.models.modeling_utils", "loading.loading:hook_diffusers"),
    ("diffusers.loaders.single_file_model", "loading.loading:hook_diffusers"),
    ("diffusers.hooks.group_offloading", "integrations.diffusers.group_offload:hook"),
    ("diffusers.pipelines.pipeline_utils", "integrations.diffusers.everywhere:hook"),
)
_patches = Patches()


def install(**settings: object) -> None:
    """Sees loading, warmup, moves and plain loops, adds the callback to each Trainer, and watches each pipeline.

    It imports no library: each is hooked once the program has imported it. A second call only replaces the settings.
    """
    Settings.load(settings)
    is_first, installed.keywords = installed.keywords is None, settings
    if is_first:
        for library, ours in _HOOKS:
            installed.when_imported(_patches, library, ours)


def uninstall() -> None:
    """Leaves every patched attribute as it was. Trainers that exist keep their callback."""
    _patches.undo()
    installed.keywords = None
    if ambient := sys.modules.get("observatory.runtime.ambient"):
        ambient.close()

"""install() and uninstall(): Observatory for all that a process does, with no other line."""

import sys
from typing import TYPE_CHECKING

from observatory.core.keywords import SettingsKeywords, takes_settings
from observatory.core.patching import Patches
from observatory.core.settings import Settings
from observatory.runtime import installed

if TYPE_CHECKING:
    from typing_extensions import Unpack

_HOOKS = (
    ("torch", "integrations.torch.moves:hook"),
    ("torch", "integrations.torch.hooks:hook"),
    ("accelerate.accelerator", "integrations.accelerate.hooks:hook"),
    ("lightning.pytorch.trainer.trainer", "integrations.lightning.hooks:hook"),
    ("pytorch_lightning.trainer.trainer", "integrations.lightning.hooks:hook"),
    ("accelerate.hooks", "integrations.accelerate.offload_traffic:hook"),
    ("accelerate.big_modeling", "integrations.accelerate.dispatch:hook"),
    ("transformers.modeling_utils", "integrations.transformers.loading:hook"),
    ("transformers.trainer", "integrations.transformers.everywhere:hook"),
    ("diffusers.training_utils", "integrations.diffusers.training:hook"),
    ("diffusers.models.modeling_utils", "integrations.diffusers.loading:hook_models"),
    ("diffusers.loaders.single_file_model", "integrations.diffusers.loading:hook_warmup"),
    ("diffusers.hooks.group_offloading", "integrations.diffusers.group_offload:hook"),
    ("diffusers.pipelines.pipeline_utils", "integrations.diffusers.loading:hook_pipelines"),
)
_patches = Patches()


@takes_settings
def install(**settings: "Unpack[SettingsKeywords]") -> None:
    """Turns Observatory on for the whole process: each training loop, pipeline and model load.

    It imports no library: each is hooked once the program has imported it. A second call only replaces the settings.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        import observatory

        observatory.install(prometheus_port=9400)
        ```
    """
    Settings.load(settings)
    is_first, installed.keywords = installed.keywords is None, dict(settings)
    if is_first:
        for library, ours in _HOOKS:
            installed.when_imported(_patches, library, ours)


def uninstall() -> None:
    """Undoes `install()`, and restores all that it patched. Trainers that exist keep their callback.

    Example:
        ```python
        observatory.install()
        trainer = Trainer(model, args, train_dataset=data)
        trainer.train()
        observatory.uninstall()
        ```
    """
    _patches.undo()
    installed.keywords = None
    if ambient := sys.modules.get("observatory.runtime.ambient"):
        ambient.close()

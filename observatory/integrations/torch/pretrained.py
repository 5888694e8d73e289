"""Makes a script's `save_pretrained` a checkpoint of its loop."""

from typing import Any

from observatory.core.patching import Patches
from observatory.integrations.torch.script import saving
from observatory.runtime import installed

_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "peft.peft_model": "PeftModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
}


def hook(patches: Patches) -> None:
    for library in _CLASSES:
        installed.when_imported(patches, library, "integrations.torch.pretrained:hook_library")


def hook_library(module: Any, patches: Patches) -> None:
    patches.wrap_class(getattr(module, _CLASSES[module.__name__]), "save_pretrained", saving)

"""Names arguments that a resume has changed in vain, since Trainer loads the checkpoint's optimizer over them."""

from pathlib import Path
from typing import Any

from observatory.core.text import listed
from observatory.integrations.transformers import facts
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.resume.checkpoint_files import saved_arguments


class OverriddenArguments(TrainerPlugin):
    title = "Comparing arguments with a checkpoint's"

    def on_epoch_start(self) -> None:
        """No sooner, since a callback may put the new values in."""
        plan = self.loop.plan
        if not (plan and plan.resume_from_checkpoint and self.first_time("epoch")):
            return
        checkpoint = Path(plan.resume_from_checkpoint)
        if names := _overridden(self.trainer, checkpoint):
            values = listed([f"{name}={getattr(self.trainer.args, name)}" for name in names])
            self.report(
                "arguments-overridden",
                f"The resume does not use {values}: Trainer loads the optimizer's settings from {checkpoint.name}.",
                "The run goes on with the checkpoint's.",
                arguments=names,
            )


def _overridden(trainer: Any, checkpoint: Path) -> list[str]:
    groups = getattr(facts.torch_optimizer(trainer), "param_groups", [])
    betas = [group["betas"] for group in groups if len(group.get("betas") or ()) > 1]
    in_use = {
        "learning_rate": getattr(trainer.lr_scheduler, "base_lrs", None) or [group.get("lr") for group in groups],
        "weight_decay": [group["weight_decay"] for group in groups if "weight_decay" in group],
        "adam_beta1": [pair[0] for pair in betas],
        "adam_beta2": [pair[1] for pair in betas],
        "adam_epsilon": [group["eps"] for group in groups if "eps" in group],
    }
    saved, asked = saved_arguments(checkpoint), {name: getattr(trainer.args, name, None) for name in in_use}
    changed = [name for name, value in asked.items() if saved.get(name, value) != value and in_use[name]]
    # Groups that are spared the decay have 0 in any run, so the old value may be in use beside the new.
    return [name for name in changed if asked[name] not in in_use[name] or saved[name] in filter(None, in_use[name])]

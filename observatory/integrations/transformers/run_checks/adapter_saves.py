"""Tells the check of an adapter's weights whether Trainer's checkpoints will hold the adapter and nothing else."""

from observatory.compat import transformers as compat
from observatory.compat.checkpoint_origin import SAVE_WEIGHTS
from observatory.core.authorship import is_library_code
from observatory.guards.checks.check import RunCheck
from observatory.guards.checks.weights_not_saved import AdapterSaves
from observatory.integrations.transformers.plugin import TrainerPlugin


class TrainerAdapterSaves(RunCheck, TrainerPlugin):
    title = "Reading how Trainer saves"

    def on_train_start(self) -> None:
        trainer = self.trainer
        methods = [getattr(trainer, name) for name in (compat.SAVE_CHECKPOINT, SAVE_WEIGHTS, "save_model")]
        methods += [each.on_save for each in trainer.callback_handler.callbacks if hasattr(each, "on_save")]
        saves = trainer.args.save_strategy != "no" and hasattr(trainer.model, "peft_config")
        self.share(AdapterSaves(saves and all(map(is_library_code, methods))), self.train_patches)

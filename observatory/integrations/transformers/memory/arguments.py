"""Tells the advice on an out-of-memory error which TrainingArguments it may change."""

from typing import Any

from observatory.compat import transformers as compat
from observatory.integrations.transformers import facts
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.memory.breakdown.advice import Options
from observatory.memory.breakdown.layout import is_checkpointed
from observatory.memory.language_loss import TransformersMemory


class AdvisedArguments(TransformersMemory, TrainerPlugin):
    title = "Advising on TrainingArguments"

    def on_train_start(self) -> None:
        args, optimizer = self.trainer.args, facts.optimizer_name(self.trainer.args)
        is_trainers = self.trainer.optimizer_cls_and_kwargs is None and not self.loop.step_owner
        is_adamw = is_trainers and type(self.loop.torch_optimizer).__name__ == "AdamW" and "adamw" in optimizer
        options = Options(
            rows=max(compat.batch_size(self.trainer) // max(args.n_gpu, 1), 1),
            accumulation=None if self.loop.updates_in_backward else args.gradient_accumulation_steps,
            checkpointing=self._checkpointing(),
            fused={"optim": "adamw_torch_fused"} if is_adamw else None,
            adafactor={"optim": "adafactor"} if is_adamw else None,
        )
        self.share(options, self.train_patches)

    def _checkpointing(self) -> dict[str, Any] | None:
        model, args = self.loop.model, self.trainer.args
        if is_checkpointed(model) or not getattr(model, "supports_gradient_checkpointing", False):
            return None
        if hasattr(args, "activation_checkpointing"):
            return {"activation_checkpointing": True}
        # The reentrant kind, the default of older releases, loses the gradients of adapters above a frozen embedding.
        return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}

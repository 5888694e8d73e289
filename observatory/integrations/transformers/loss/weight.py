"""Sees that each micro-batch weighs in its update as it should.

Trainer divides a loss by the number of micro-batches, or trusts the model to divide by `num_items_in_batch`. What
either did is read from the autograd graph. A loss is divided only where it is proven that nobody has.
"""

import contextlib
from pathlib import Path
from typing import Any

from observatory.compat import transformers as compat
from observatory.compat.torch import uncompiled
from observatory.core.authorship import is_library_code
from observatory.core.findings import CATALOG
from observatory.core.patching import Call
from observatory.distributed import ranks
from observatory.engine.order import Stage
from observatory.integrations.transformers import user_code
from observatory.integrations.transformers.loss import gradient_scale, graph
from observatory.integrations.transformers.loss.proof import Verdict, judge
from observatory.integrations.transformers.loss.torch_means import noting_means
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import TrainerStage

_SWITCH = "loss-weight"
_INFLATED = "gradient-inflated"
_MOST_FORMS = 64
_UNPROVEN = "It is left as it is, since that is not proven."


class LossWeight(TrainerPlugin):
    title = "Weighing the loss"

    def on_attach(self) -> None:
        self._verdicts: dict[object, Verdict] = {}  # by the form of the loss
        self._loss: Any = None
        self._count: Any = None
        self._factor = 1.0
        # Both are set by the first loss that seems too large, and hold from then on, so that micro-batches weigh alike.
        self._scale: int | None = None  # of the gradient that the optimizer gets, as a multiple of the right one
        self._rescales = False
        self._recorded: int | None = None  # in the checkpoint that the run resumes
        self._has_tensor_hook: bool | None = None  # of the user's, as the first forward pass shows
        self._torch_means: list[object] = []  # their nodes, in that pass
        self._is_weighing = False  # in the micro-batch under way
        if self.settings.mode == "fix":
            self.wrap(Stage.SAVE_CHECKPOINT, self._save_checkpoint)

    def on_train_start(self) -> None:
        args, plan = self.trainer.args, self.loop.plan
        self._checkpoint = Path(plan.resume_from_checkpoint) if plan and plan.resume_from_checkpoint else None
        self._recorded = gradient_scale.recorded(self._checkpoint) if self._checkpoint else None
        has_parts = max(args.gradient_accumulation_steps, args.world_size, args.n_gpu) > 1
        if plan and (has_parts or self._checkpoint):  # else there is nothing to weigh
            self.wrap(Stage.MICRO_BATCH, self._micro_batch, self.train_patches)
            self.wrap(TrainerStage.LOSS, self._compute_loss, self.train_patches)
            self.wrap(Stage.BACKWARD, self._backward, self.train_patches)

    def _micro_batch(self, call: Call, batch: Any) -> Any:
        count = self.steps.tracker.micro_batches
        is_short = count < self.trainer.args.gradient_accumulation_steps
        if not (count and (is_short or self._rescales or (self._scale is None and self.steps.is_sampled))):
            return call(batch)
        self._is_weighing, self._factor = True, 1.0
        try:
            loss = call(batch)
        finally:
            self._is_weighing, self._loss, self._count = False, None, None
            self._torch_means.clear()
        return loss if self._factor == 1 else loss * self._factor

    def _compute_loss(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_weighing:
            return call(model, inputs, *args, **kwargs)
        self._count = kwargs.get("num_items_in_batch")
        if self._has_tensor_hook is None:
            with user_code.noting_tensor_hooks(hooks := list[object]()), self._noting_means():
                self._loss = call(model, inputs, *args, **kwargs)
            self._has_tensor_hook = not all(map(is_library_code, hooks))
        else:
            self._loss = call(model, inputs, *args, **kwargs)
        return self._loss

    def _noting_means(self) -> contextlib.AbstractContextManager[None]:
        """A compiled model would trace the hooks."""
        trainer = self.trainer
        is_compiled = trainer.args.torch_compile or uncompiled(trainer.model) is not trainer.model
        return contextlib.nullcontext() if is_compiled else noting_means(self._torch_means)

    def _backward(self, call: Call, loss: Any, *args: Any, **kwargs: Any) -> Any:
        has_graph = self._loss is not None and getattr(loss, "grad_fn", None) is not None
        weight = self.guarded(self._weight, loss, kwargs) if has_graph else None
        up, down = weight or (1, 1)
        self._loss, self._factor = None, up / down
        return call(loss if up == down else loss * up / down, *args, **kwargs)

    def _save_checkpoint(self, call: Call) -> Any:
        result = call()
        self.run.probe("Writing the gradient scale into checkpoints", self._write_scale)
        return result

    def _write_scale(self) -> None:
        scale, folder = self._scale or self._recorded, self.loop.checkpoints.folder(self.loop.global_step)
        if scale and self.trainer.args.should_save and folder.is_dir():
            gradient_scale.write(folder, scale, self.trainer.state)

    def _weight(self, given: Any, backward_options: dict[str, Any]) -> tuple[int, int] | None:
        """The fraction to multiply the loss by. `given` is what Trainer has made of it."""
        trainer = self.trainer
        is_averaged = trainer.args.n_gpu > 1 and given.grad_fn.name().startswith("Mean")
        if given is not self._loss and not is_averaged:
            return self._weight_of_divided(given)
        is_divided = self.loop.strategy.divides_loss(
            backward_options, trainer.accelerator.gradient_accumulation_steps != 1
        )
        if is_divided or getattr(trainer, "loss_is_scaled_for_ga", None):
            return None
        root, devices = graph.root_of(self._loss), 1
        # Trainer's own compute_loss makes up for DDP's average, as suits a loss that is divided by the count.
        if trainer.args.average_tokens_across_devices:
            factor = max(trainer.args.world_size, trainer.args.n_gpu)
            is_trainers = factor == 1 or is_library_code(trainer.compute_loss)
            if is_trainers and (inner := graph.beneath(root, "Mul", factor)):
                root, devices = inner, factor
        return self._weight_of_undivided(self._verdict(root), devices)

    def _weight_of_divided(self, given: Any) -> tuple[int, int] | None:
        count, accumulation = self.steps.tracker.micro_batches, self.trainer.args.gradient_accumulation_steps
        if count >= accumulation or not graph.beneath(given.grad_fn, "Div", accumulation):
            return None
        if "training_step" not in compat.running_methods(self.trainer):  # the division is the user's own
            return None
        code = self._rescaling_code()
        fixes = self.settings.allows(_SWITCH) and not code
        why_not = f"Nothing was changed, since {code} may make up for that." if code else self.settings.why_not(_SWITCH)
        if self.first_time("last update"):
            self.report(
                "last-window-misweighted",
                f"The last update of the epoch has {count} of {accumulation} micro-batches, and Trainer divides their "
                f"losses by {accumulation}, so they count too little.",
                f"They are divided by {count} instead." if fixes else why_not,
                severity="info" if code else None,
                corrected=fixes,
                window=count,
            )
        return (accumulation, count) if fixes else None

    def _verdict(self, root: Any) -> Verdict:
        terms = graph.terms_of(root)
        if (form := graph.form_of(terms)) not in self._verdicts:
            if len(self._verdicts) == _MOST_FORMS:
                self._verdicts.clear()
            is_mean = any(root is node for node in self._torch_means)
            self._verdicts[form] = Verdict.PROVEN if is_mean else judge(self.trainer, terms, self._count)
        return self._verdicts[form]

    def _weight_of_undivided(self, verdict: Verdict, devices: int) -> tuple[int, int] | None:
        if verdict is Verdict.NO_SIGN:
            return None
        stock_scale = self.trainer.args.gradient_accumulation_steps * devices
        if verdict is Verdict.SUSPECT_TERM:
            self._name_term(stock_scale)
        elif self._scale is None:
            self._decide(verdict, stock_scale)
        elif self._rescales and verdict is Verdict.SUSPECT:
            self._name_suspect(stock_scale, "it has taken another form than the one that is being divided")
        if self._rescales and self._scale and verdict in (Verdict.PROVEN, Verdict.HAS_BARE_MEAN):
            return self._scale, self.steps.tracker.micro_batches * devices
        return None

    def _decide(self, verdict: Verdict, stock_scale: int) -> None:
        self._scale = stock_scale
        if verdict is not Verdict.PROVEN and not self._is_proven_on_first_rank(False):
            self._name_suspect(stock_scale, "its other factors or terms may make up for that")
        elif code := self._rescaling_code():
            self._name_suspect(stock_scale, f"{code} may rescale the gradient")
        elif not self._is_proven_on_first_rank(True):
            self._name_suspect(stock_scale, "it has another form on another rank")
        elif not self.settings.allows(_SWITCH):
            self._name_proven(stock_scale, self.settings.why_not(_SWITCH))
        else:
            self._scale = (
                gradient_scale.trained_with(self._checkpoint, self.trainer, stock_scale) if self._checkpoint else 1
            )
            self._rescales = self._scale != stock_scale
            self._name_proven(stock_scale, self._action())

    def _rescaling_code(self) -> str | None:
        return self.loop.user_code.between_loss_and_update(bool(self._has_tensor_hook))

    def _is_proven_on_first_rank(self, own: bool) -> bool:
        """Whichever comes here first decides, so that the ranks weigh alike and none waits."""
        return ranks.agree(f"loss-weight/{self.run.info.id}", str(own)) == "True"

    def _action(self) -> str:
        if self._scale == 1 or not self._checkpoint:
            return "Each loss is divided as Trainer does for other models."
        return (
            f"The run goes on at the scale that {self._checkpoint.name} was trained with, {self._scale} times the "
            "right one, since its optimizer state and learning rate are fitted to that."
        )

    def _name_proven(self, stock_scale: int, action: str) -> None:
        if stock_scale == self._scale == 1:
            return
        is_kept = self._scale != 1 and self._checkpoint and self.settings.allows(_SWITCH)
        self.report(
            _INFLATED,
            f"Trainer takes the loss of {type(self.trainer.model).__name__} to be divided by num_items_in_batch, but "
            "it is a mean over one micro-batch. The gradient and the logged loss are "
            f"{max(stock_scale, self._scale or 1)} times too large.",
            action,
            advice=f"For your next run: {self._advice}" if is_kept else self._advice,
            corrected=self._scale == 1,
            factor=stock_scale,
            scale=self._scale,
            proven=True,
        )

    def _name_suspect(self, stock_scale: int, doubt: str) -> None:
        if stock_scale > 1 and self.first_time("suspect"):
            jumps = self._recorded == 1 and not self._rescales
            self.report(
                _INFLATED,
                f"A suspicion: Trainer takes the loss of {type(self.trainer.model).__name__} to be divided by "
                "num_items_in_batch, and it looks like a mean over one micro-batch. Then the gradient is "
                f"{stock_scale} times too large, but {doubt}.",
                f"{_UNPROVEN} The checkpoint was trained with the right scale." if jumps else _UNPROVEN,
                severity="warning" if jumps else "info",
                advice=f"If nothing of yours divides by gradient_accumulation_steps: {self._advice}",
                factor=stock_scale,
                proven=False,
            )

    def _name_term(self, stock_scale: int) -> None:
        if stock_scale > 1 and self.first_time("term"):
            self.report(
                _INFLATED,
                "A suspicion: one term of the loss is divided by num_items_in_batch, and another is not. Unless that "
                f"is a sum over rows, or its coefficient allows for it, it counts {stock_scale} times too much.",
                _UNPROVEN,
                severity="info",
                advice=f"If so, divide the coefficient of that term by {stock_scale}.",
                factor=stock_scale,
                proven=False,
            )

    @property
    def _advice(self) -> str:
        if self.trainer.compute_loss_func is None:
            return CATALOG[_INFLATED].advice
        return "In compute_loss_func, sum the loss and divide it by num_items_in_batch."

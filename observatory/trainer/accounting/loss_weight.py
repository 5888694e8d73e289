"""Sees that each micro-batch weighs in its window as it should.

Trainer divides a loss by the length of the window, or trusts the model to divide by `num_items_in_batch`. What it did
is read from the autograd graph, and what the model does is seen by handing it a number that notices being used.
"""

from typing import Any

import torch

from observatory.core import signatures
from observatory.core.findings import CATALOG
from observatory.core.patching import Call, Patches
from observatory.probes.batches import shallow_copy
from observatory.probes.models import is_compiled
from observatory.trainer import adapter
from observatory.trainer.accounting.loss_signs import Terms, last_scaling
from observatory.trainer.accounting.loss_verdicts import Asked, Verdicts
from observatory.trainer.accounting.traced_number import Trace
from observatory.trainer.attributes import state_of
from observatory.trainer.part import Part

_SWITCH = "loss-weight"
_INFLATED = "gradient-inflated"
_SLIGHT = 0.05  # of a loss's value: less hardly changes a run


class LossWeight(Part):
    title = "Weighing the loss"
    depth = 10

    def attach(self) -> None:
        self._verdicts = Verdicts(self)
        self._loss: Any = None
        self._asked: Asked | None = None
        self._factor = 1.0
        self._around_loss = signatures.fitted(self.trainer, "compute_loss", self._compute_loss, takes=2)
        self._around_backward = signatures.fitted(self.trainer.accelerator, "backward", self._backward, takes=1)
        self.patches.wrap(self.trainer, "training_step", self._training_step, takes=2)

    def begin(self) -> None:
        args = self.trainer.args
        if max(args.gradient_accumulation_steps, args.world_size, args.n_gpu) == 1:
            self.patches.undo()  # a window of one batch has nothing to weigh

    @property
    def _window(self) -> int:
        return self.session.ledger.window

    def _training_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        if self.session.loop is None or not self._window:
            return call(*args, **kwargs)
        short = self._window < trainer.args.gradient_accumulation_steps
        spread = self._window > 1 or trainer.args.world_size > 1 or trainer.args.n_gpu > 1
        if not (short or (spread and (self._verdicts.any_is_a_mean is not False or self.session.is_sampled))):
            return call(*args, **kwargs)
        self._factor = 1.0
        with Patches(weakly=False) as patches:
            patches.hook(trainer, "compute_loss", self._around_loss)
            patches.hook(trainer.accelerator, "backward", self._around_backward)
            try:
                loss = call(*args, **kwargs)
            finally:
                self._loss = self._asked = None
        return loss if self._factor == 1 else loss * self._factor

    def _compute_loss(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(model, inputs, *args, **kwargs)
        items, trace = kwargs.get("num_items_in_batch"), Trace()
        self._asked = Asked(shallow_copy(inputs), items, trace)
        if self._verdicts.any_is_a_mean is not None:
            self._loss = call(model, inputs, *args, **kwargs)
            return self._loss
        # What is compiled already would be compiled once more for another type, and nn.DataParallel strips the type.
        compiles = is_compiled(model) or adapter.has_compiled_loss(self.trainer)
        if items is not None and self.trainer.args.n_gpu <= 1 and not compiles:
            kwargs["num_items_in_batch"] = trace.of(items)
        # Sharding swaps the weights in each pass.
        before = None if adapter.is_sharded(self.trainer) else self.session.guarded(self, state_of, self.trainer)
        with trace.lasting():
            self._loss = call(model, inputs, *args, **kwargs)
        if before:
            written = self.session.guarded(self, before.changed_tensors, self.session.buffers)
            self._verdicts.stirred = before.moved_beside() + (written or [])
        return self._loss

    def _backward(self, call: Call, loss: Any, *args: Any, **kwargs: Any) -> Any:
        up, down = (self._loss is not None and self.session.guarded(self, self._weight, loss)) or (1, 1)
        self._loss, self._factor = None, up / down
        return call(loss if up == down else loss * up / down, *args, **kwargs)

    def _weight(self, given: Any) -> tuple[float, float] | None:
        """The fraction to multiply the loss by."""
        args, window = self.trainer.args, self._window
        accumulation = args.gradient_accumulation_steps
        averaged = args.n_gpu > 1 and given.grad_fn.name().startswith("Mean")
        if given is not self._loss and not averaged:  # Trainer, or a subclass, has scaled it
            self._verdicts.any_is_a_mean = self._verdicts.any_is_a_mean or False
            if window == accumulation or last_scaling(given, "Div") != accumulation:
                return None
            message = (
                f"Trainer divides the loss of a last window of {window} by {accumulation}, so it counts too little."
            )
            fixes = self._name("last-window-misweighted", message, "It is divided by its own length.", window=window)
            return (accumulation, window) if fixes else None
        if max(window, args.world_size, args.n_gpu) == 1:
            return None
        assert self._asked
        terms = Terms(self._loss)
        if not self._verdicts.is_plain_mean(terms, self._asked) or (excess := self._excess) == 1:
            return None
        message = (
            f"Trainer takes the loss of {type(self.trainer.model).__name__} to be divided by num_items_in_batch, but "
            f"it does not depend on that. The gradient and the logged loss are {excess} times too large."
        )
        action = "Each loss is divided as Trainer does for other models."
        if not terms.is_surely_a_mean:
            action += f' If yours is a sum over rows, it was right: pass disable="{_SWITCH}".'
        fixes = self._name(_INFLATED, message, action, factor=excess)
        return (1, excess) if fixes else None

    @property
    def devices(self) -> int:
        return int(max(self.trainer.args.world_size, self.trainer.args.n_gpu))

    @property
    def _excess(self) -> int:
        return self._window * (self.devices if last_scaling(self._loss, "Mul") == self.devices else 1)

    @property
    def corrects(self) -> bool:
        return self.settings.allows(_SWITCH)

    def say_inflated_in_part(self, share: float) -> None:
        if (excess := self._excess) > 1 and self.first_time("in part"):
            self.say(
                _INFLATED,
                f"A term that makes {abs(share):.1%} of the loss does not depend on num_items_in_batch, while the rest "
                f"is weighed by its window. Unless it is a sum over rows, it counts {excess} times too much.",
                "It is left as it is.",
                severity="info" if abs(share) < _SLIGHT else None,
                advice=f"Divide the coefficient of that term by {excess}.",
                factor=excess,
                share=share,
            )

    def say_untested(self, cause: str) -> None:
        if self.first_time("untested"):
            message = f"The loss, or a term of it, seems not to depend on num_items_in_batch, but {cause}."
            self.say("correction-unavailable", message, "It is left as it is.", advice=self._advice)

    @property
    def _advice(self) -> str:
        if self.trainer.compute_loss_func is None:
            return CATALOG[_INFLATED].advice
        return "In compute_loss_func, sum the loss and divide it by num_items_in_batch."

    def _name(self, code: str, message: str, action: str, **evidence: Any) -> bool:
        fixes = self.corrects
        if self.first_time(code):
            advice = self._advice if code == _INFLATED else None
            self.say(
                code,
                message,
                action if fixes else self.settings.why_not(_SWITCH),
                advice=advice,
                corrected=fixes,
                **evidence,
            )
        return fixes

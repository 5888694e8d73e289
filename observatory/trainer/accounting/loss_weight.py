"""Sees that each micro-batch weighs in its window as it should.

Trainer divides a loss by the length of the window, or trusts the model to divide by `num_items_in_batch`. What it did
is read from the autograd graph, and what the model does is seen by handing it a number that notices being used.
Each form that the loss takes, as with several tasks or stages, gets a verdict of its own.
"""

from typing import Any

import torch

from observatory.core import signatures
from observatory.core.findings import CATALOG
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.signals import reraise_if_signalled
from observatory.core.text import describe, listed
from observatory.probes.batches import rows_of, shallow_copy
from observatory.probes.models import is_compiled
from observatory.remedies import splitting
from observatory.runtime import ranks
from observatory.trainer import adapter
from observatory.trainer.accounting.loss_signs import Terms, last_scaling
from observatory.trainer.accounting.loss_trials import Trials
from observatory.trainer.accounting.traced_number import Trace
from observatory.trainer.attributes import state_of
from observatory.trainer.part import Part

_SWITCH = "loss-weight"
_INFLATED = "gradient-inflated"
_MOST_ROUNDS = 3
_MOST_FORMS = 16
_MOST_BLANKS = 32
# Of a loss's value: what rounding can explain, and what changes a run.
_NOISE, _SLIGHT = 2e-3, 0.05


class LossWeight(Part):
    title = "Weighing the loss"
    depth = 10

    def attach(self) -> None:
        self._ignores_items: bool | None = None  # None until the first verdict, then whether any form does
        self._verdicts: dict[object, bool] = {}  # by form
        self._loss: Any = None
        self._probe: Any = None
        self._stirred: list[str] = []  # what a pass changes, and a trial would not put back
        self._factor, self._rounds, self._blanks = 1.0, 0, 0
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
        if not (short or (spread and (self._ignores_items is not False or self.session.is_sampled))):
            return call(*args, **kwargs)
        self._factor = 1.0
        with Patches(weakly=False) as patches:
            patches.hook(trainer, "compute_loss", self._around_loss)
            patches.hook(trainer.accelerator, "backward", self._around_backward)
            try:
                loss = call(*args, **kwargs)
            finally:
                self._loss = self._probe = None
        return loss if self._factor == 1 else loss * self._factor

    def _compute_loss(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(model, inputs, *args, **kwargs)
        items, trace = kwargs.get("num_items_in_batch"), Trace()
        self._probe = shallow_copy(inputs), items, trace
        if self._ignores_items is not None:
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
            self._stirred = before.moved_beside() + (written or [])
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
            self._ignores_items = self._ignores_items or False
            if window == accumulation or last_scaling(given, "Div") != accumulation:
                return None
            message = (
                f"Trainer divides the loss of a last window of {window} by {accumulation}, so it counts too little."
            )
            fixes = self._name("last-window-misweighted", message, "It is divided by its own length.", window=window)
            return (accumulation, window) if fixes else None
        if max(window, args.world_size, args.n_gpu) == 1:
            return None
        terms = Terms(self._loss)
        if not self._verdict(terms) or (excess := self._excess) == 1:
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
    def _devices(self) -> int:
        return int(max(self.trainer.args.world_size, self.trainer.args.n_gpu))

    @property
    def _excess(self) -> int:
        return self._window * (self._devices if last_scaling(self._loss, "Mul") == self._devices else 1)

    def _verdict(self, terms: Terms) -> bool | None:
        if (form := terms.form) in self._verdicts:
            return self._verdicts[form]
        if len(self._verdicts) >= _MOST_FORMS or (verdict := self._is_plain_mean(terms)) is None:
            return self._ignores_items
        self._verdicts[form], self._ignores_items = verdict, self._ignores_items or verdict
        return verdict

    def _is_plain_mean(self, terms: Terms) -> bool | None:
        """Whether the loss takes no account of its window. None if this batch cannot tell: the next is asked."""
        trainer, (inputs, items, trace) = self.trainer, self._probe
        function, accumulation = trainer.compute_loss_func, trainer.args.gradient_accumulation_steps
        declared = getattr(trainer, "loss_is_scaled_for_ga", None) or (function is not None and not callable(function))
        shape = accumulation, rows_of(inputs) or 1, trainer.args.world_size
        is_counted = any(terms.counted(items))
        is_clear = bool(declared or (not is_counted and accumulation > 1 and terms.add_up_over_window(*shape)))
        # The count may go into a loss that is then dropped, or that has a mean added to it.
        if is_counted or trace.is_used or self._ignores_items is False:
            is_clear = is_clear or not terms.has_suspect(items, *shape)
        is_weighed = declared or is_counted or trace.is_used
        seems_a_sum = is_clear and not is_weighed and terms.may_sum_means(*shape)
        # Only a run that is about to be corrected may be disturbed.
        if self._stirred and (seems_a_sum or not is_clear) and (is_weighed or not self.settings.allows(_SWITCH)):
            self._untested(f"a trial would change {listed(self._stirred)}")
            is_clear, seems_a_sum = True, False
        if trainer.args.world_size == 1:
            if is_clear and not seems_a_sum:
                return False
            grows = self._grows_with_rows(terms, seems_a_sum)
            return not (seems_a_sum if grows is None else grows) and self._test()
        if self._ignores_items is None:
            return self._test_together(terms, is_clear, seems_a_sum)
        if self._ignores_items and not is_counted:
            return not is_clear
        if not is_clear:
            self._untested("it took this form in mid-run, when the ranks cannot test it together")
        return False

    def _test_together(self, terms: Terms, is_clear: bool, seems_a_sum: bool) -> bool | None:
        """A forward pass may gather shards, or have a collective of its own, so all ranks test it or none does."""
        self._rounds += 1
        key = f"loss-weight/{self.session.run.info.id}/{self._rounds}"
        try:
            if ranks.first_verdict(key, False if is_clear and not seems_a_sum else None) is False:
                return False
            grows = ranks.first_verdict(f"{key}/grows", self._grows_with_rows(terms, seems_a_sum))
            if ranks.first_verdict(f"{key}/sum", seems_a_sum if grows is None else grows):
                return False
            return ranks.first_verdict(f"{key}/tested", self._test())
        except ranks.NoAnswerError:
            if self._rounds < _MOST_ROUNDS:
                return None
            if not is_clear:
                self._untested("another rank did not answer")
            return False

    def _trials(self) -> Trials:
        _, items, trace = self._probe
        return Trials(self.trainer, self.session.buffers, items, self._window, trace.met_compiler)

    def _grows_with_rows(self, terms: Terms, seems_a_sum: bool) -> bool | None:
        """A sum over its rows is right as it is. None leaves that question to the graph."""
        inputs = self._probe[0]
        is_open = seems_a_sum or terms.may_be_a_sum(rows_of(inputs) or 1, self._devices)
        return self._trials().grows_with_rows(inputs) if is_open else None

    def _test(self) -> bool | None:
        """A tensor can be read without its knowing, so the suspicion is tested with two more forward passes."""
        inputs, trials = self._probe[0], self._trials()
        smallest = inputs if splitting.obstacle(inputs) else splitting.rows(inputs, 0, 2)
        for batch in (inputs, smallest):
            try:
                return self._read(trials.fixed_share(batch))
            except Exception as error:
                reraise_if_signalled(error)
                if not is_oom(error):  # as where compute_loss takes a gradient
                    self._untested(f"a trial without gradients failed: {describe(error)}")
                    return False
        self._untested("there was no memory to make sure")
        return None

    def _read(self, share: float | None) -> bool | None:
        if share is None:
            self._blanks += 1
            if self._blanks == _MOST_BLANKS:
                self._untested(f"it was 0 or not finite in {_MOST_BLANKS} batches, which shows nothing")
            return None
        if abs(share - 1) <= _NOISE:
            return True
        if abs(share) > _NOISE and self._excess > 1 and len(Terms(self._loss)) > 1 and self.first_time("in part"):
            self.say(
                _INFLATED,
                f"A term that makes {abs(share):.1%} of the loss does not depend on num_items_in_batch, while the rest "
                f"is weighed by its window. Unless it is a sum over rows, it counts {self._excess} times too much.",
                "It is left as it is.",
                severity="info" if abs(share) < _SLIGHT else None,
                advice=f"Divide the coefficient of that term by {self._excess}.",
                factor=self._excess,
                share=share,
            )
        return False

    def _untested(self, cause: str) -> None:
        if self.first_time("untested"):
            message = f"The loss, or a term of it, seems not to depend on num_items_in_batch, but {cause}."
            self.say("correction-unavailable", message, "It is left as it is.", advice=self._advice)

    @property
    def _advice(self) -> str:
        if self.trainer.compute_loss_func is None:
            return CATALOG[_INFLATED].advice
        return "In compute_loss_func, sum the loss and divide it by num_items_in_batch."

    def _name(self, code: str, message: str, action: str, **evidence: Any) -> bool:
        fixes = self.settings.allows(_SWITCH)
        if self.first_time(code):
            advice = self._advice if code == _INFLATED else None
            self.say(code, message, action if fixes else self.settings.why_not(_SWITCH), advice=advice, **evidence)
        return fixes

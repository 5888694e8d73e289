"""The hooks on a step's passes, its clipping and its update: one on each call, however many parts need it.

A hook costs several times what a method call does. So these time the call, and pass it on to the window that can replay
it, or to the gradient guard.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from math import isfinite
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.signatures import UnexpectedTarget
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.counting import COUNTING, FurtherLosses, counter_for
from observatory.integrations.transformers.part import Part
from observatory.runtime.worker import TICK

if TYPE_CHECKING:
    from observatory.integrations.transformers.updates.gradients import GradientGuard


class StepHooks(Part):
    title = "Timing the steps"
    depth = 12

    def attach(self) -> None:
        trainer, session = self.trainer, self.session
        self._timeline, self._meter, self._counts = session.run.timeline, session.meter, True
        self.guard: GradientGuard | None = None
        self._losses, self._nudge_at = FurtherLosses(session), 0.0
        self._pauses_after_clipping, self._on_host = True, session.run.device.type == "cpu"
        self._unhooked: dict[str, str] = {}  # and why
        self._hook(self.patches, trainer, "training_step", self._training_step, takes=2)
        self._hook(self.patches, trainer.accelerator, "backward", self._backward)
        if adapter.updates_in_backward(trainer.args):  # Trainer's norm is then that of no gradients
            return
        self._hook(self.patches, trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm, takes=2)
        if hasattr(trainer, "_mixed_mesh_grad_norm"):  # for sharded weights beside whole ones, as with LoRA
            self._hook(self.patches, trainer, "_mixed_mesh_grad_norm", self._clip_grad_norm, takes=1)

    def begin(self) -> None:
        self._counter = counter_for(self.trainer)
        self._pauses_after_clipping = False

    def expect_handler(self, event: str) -> None:
        self._pauses_after_clipping |= event == "on_pre_optimizer_step"

    def hook_optimizer(self) -> None:
        """On accelerate's wrapper: a script may replace or wrap what is inside it."""
        self._optimizer = adapter.torch_optimizer(self.trainer)
        self._unhooked.pop("step", None)
        self._hook(self.optimizer_patches, self.trainer.optimizer, "step", self._step)

    def _hook(self, patches: Patches, owner: object, name: str, around: Call, takes: int = 0) -> None:
        """One call that is not as we know it leaves the others hooked."""
        try:
            patches.wrap(owner, name, around, takes=takes)
        except UnexpectedTarget as error:
            self._unhooked[name] = str(error)
            self.session.run.turn_off(f"Timing {name}", error)

    @classmethod
    def on(cls, borrower: Part, *names: str) -> "StepHooks":
        """For a part that cannot work unless these calls are hooked."""
        if (hooks := borrower.session.part(cls)) is None:
            raise UnexpectedTarget("the calls of a step are not hooked")
        if causes := [hooks._unhooked[name] for name in names if name in hooks._unhooked]:
            raise UnexpectedTarget(causes[0])
        return hooks

    def _training_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        timeline, session = self._timeline, self.session
        if not session.began:
            return call(model, inputs, *args, **kwargs)
        uncounted = None
        if timeline.device and isinstance(inputs, Mapping):
            uncounted = dict(inputs)  # counting tokens launches kernels, so it waits. compute_loss may pop a key.
        elif self._counts:
            try:
                self._counter.count(inputs, self._meter.work)
            except Exception as error:
                self._counts = not session.run.probe_failed(COUNTING, error)
        # A hook makes torch call the model by a slower way, so one that has no further losses is only sampled.
        if listens := session.is_sampled or self._losses.were_seen:
            self._losses.listen_to(model)
        timeline.enter("forward")
        try:
            if session.window and session.in_step:
                loss = session.window.run_next(call, model, inputs, args, kwargs)
            else:
                loss = call(model, inputs, *args, **kwargs)
        except BaseException:
            timeline.note_failure()
            raise
        finally:
            timeline.enter("other")
            losses = self._losses.stop_listening() if listens else ()
        session.ledger.waiting += 1
        work = self._meter.work
        try:
            if self._on_host and type(loss) is Tensor:
                work.numbers += "loss", loss.item()
            else:
                work.add("loss", loss)
        except RuntimeError:  # it is no single number
            pass
        if losses or uncounted or timeline.device:
            self._while_the_device_works(uncounted, losses)
        return loss

    def _while_the_device_works(self, uncounted: object, losses: Iterable[tuple[str, Any]]) -> None:
        """It has the backward pass before it, which Trainer waits for next. Until then the host's time is free."""
        timeline, work = self._timeline, self._meter.work
        if uncounted:
            self.session.run.probe(COUNTING, self._counter.count, uncounted, work)
        for name, value in losses:
            work.add_value(name, value)
        if timeline.device and timeline.progressed >= self._nudge_at:
            self._nudge_at = timeline.progressed + TICK
            self.session.run.worker.nudge()

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._timeline.phase == "forward":  # and it lasts until training_step ends
            self._timeline.enter("backward")
        if self.session.is_sampled and self.session.began:
            self.session.before_backward()
        return call(*args, **kwargs)

    def _clip_grad_norm(self, call: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        timeline, session = self._timeline, self.session
        if timeline.phase not in ("other", "optimizer"):  # the user's own clipping, perhaps of a part
            return call(parameters, *args, **kwargs)
        timeline.enter("optimizer")
        if type(parameters) is GeneratorType or isinstance(parameters, Iterator):
            parameters = [*parameters]  # for a second try
        try:
            norm = self._meter.grad_norm = call(parameters, *args, **kwargs)
        except Exception as error:
            if not (session.window and session.in_step and is_oom(error)):
                raise
            raised, again = [error], functools.partial(call, parameters, *args, **kwargs)
        else:
            if self._pauses_after_clipping or not session.in_step:
                timeline.enter("other")
            return norm
        norm = self._meter.grad_norm = session.window.recovery.clip_again(raised, again)
        timeline.enter("other")
        return norm

    def _step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        timeline, meter, guard = self._timeline, self._meter, self.guard
        try:
            rate = self._optimizer.param_groups[0]["lr"]
        except (AttributeError, LookupError, TypeError):
            rate = None
        if type(rate) is float:
            meter.work.numbers += "learning_rate", rate
        else:
            meter.work.add("learning_rate", rate)
        if (after := timeline.phase) == "optimizer":  # since the clipping
            after = "other"
        elif after != "recovery":
            timeline.enter("optimizer")
        try:
            if guard:
                norm = meter.grad_norm
                if not (guard.trusts_the_norm and type(norm) is Tensor and isfinite(value := norm.item())):
                    return guard.step(call, *args, **kwargs)
                meter.grad_norm = value
            return call(*args, **kwargs)
        except BaseException:
            timeline.note_failure()
            raise
        finally:
            timeline.enter(after)

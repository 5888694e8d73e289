"""Follows a script's scaler, its clipping and the steps of its optimizers."""

import functools
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from observatory.core.findings import FirstTime, finding
from observatory.core.isolation import user_call
from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.integrations.torch.epochs import Epochs
from observatory.integrations.torch.listener import Listener
from observatory.integrations.torch.optimizers import calls_closure_first, parameters_of
from observatory.integrations.torch.progress import Progress


class Updates(Listener):
    progress: Progress
    epochs: Epochs

    def __init__(self) -> None:
        super().__init__()
        self.optimizers = weakref.WeakSet[Any]()
        self._first_time = FirstTime()
        self._forget_updates()

    def _forget_updates(self) -> None:
        self._clipped: list[Any] | None = None  # the parameters of `meter.grad_norm`
        self._covers: dict[tuple[int, int], bool] = {}
        self._scaled: tuple[int, torch.Tensor] | None = None  # a scaled loss's id, and the loss
        self._use(SimpleNamespace(param_groups=[]))

    @property
    def torch_optimizer(self) -> Any:
        return self._optimizer() or self._parameters

    def scale(self, call: Call, scaler: Any, /, outputs: Any) -> Any:
        scaled = call(scaler, outputs)
        if isinstance(outputs, torch.Tensor) and outputs.numel() == 1:
            self._scaled = id(scaled), outputs.detach()
        return scaled

    def unscaled(self, loss: torch.Tensor) -> torch.Tensor:
        scaled, self._scaled = self._scaled, None
        return scaled[1] if scaled and scaled[0] == id(loss) else loss

    def total_norm(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self.stage(Stage.CLIP, call, *args, **kwargs)

    def clip(self, call: Call, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = list(parameters) if isinstance(parameters, Iterator) else parameters
        self._clipped = listed if isinstance(listed, list) else None
        return self.stage(Stage.CLIP, call, listed, *args, **kwargs)

    def step(self, call: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure) or self.progress.is_evaluating:
            return self.update(functools.partial(call, optimizer, *args, **kwargs), optimizer)

        def step_with(closure: Call) -> Any:
            if args:
                return call(optimizer, closure, *args[1:], **kwargs)
            return call(optimizer, **kwargs | {"closure": closure})

        return self._update_with_closure(step_with, optimizer, closure)

    def scaled_step(self, call: Call, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Where it skips the update, the optimizer's own step is not called."""
        step = functools.partial(call, scaler, optimizer, *args, **kwargs)
        return self.update(step, optimizer, scaler) if scaler.is_enabled() else step()

    def update(self, call: Call, optimizer: Any, scaler: Any = None) -> Any:
        """`call` takes no argument. With a `scaler` it is that one's step."""
        if self.progress.is_evaluating:
            return call()
        self.is_certain = True
        self.optimizers.add(optimizer)
        self.progress.before_update(optimizer)
        if optimizer is not self._optimizer():
            self._use(optimizer)
        if (scaler is None) != (self.scaler is None):
            self.scaler = scaler
            self.engine.change_optimizer()
        if not self._clipping_covers(optimizer):
            self.steps.meter.grad_norm = None
        result = self.stage(Stage.OPTIMIZER_STEP, call)
        self._after_update(optimizer)
        return result

    def _update_with_closure(self, call: Call, optimizer: Any, closure: Call) -> Any:
        """`call` takes the closure, which computes the gradients."""
        if calls_closure_first(optimizer):
            with torch.enable_grad():
                loss = user_call(closure)
            self.update(functools.partial(call, lambda: loss), optimizer)
            return loss
        self.cannot_guard(f"{type(optimizer).__name__}.step computes them itself, through its closure")
        self.is_certain = True
        self.optimizers.add(optimizer)
        self.progress.before_update(optimizer)
        self._use(optimizer)
        self.steps.meter.work.add("learning_rate", optimizer.param_groups[0].get("lr"))
        result = self.run.timeline.during("optimizer", self._with_closure_alone_heard, call, closure)
        self._after_update(optimizer)
        return result

    def _with_closure_alone_heard(self, call: Call, closure: Call) -> Any:
        """The optimizer may step another one inside it."""

        def heard(*args: Any, **kwargs: Any) -> Any:
            self.is_busy = False
            try:
                return self.run.timeline.during("forward", closure, *args, **kwargs)
            finally:
                self.is_busy = True

        self.is_busy = True
        try:
            return call(heard)
        finally:
            self.is_busy = False

    def _after_update(self, optimizer: Any) -> None:
        if self.is_open:
            self._error = None
            self.progress.after_update(optimizer)
            if self.epochs.current is None or self.epochs.current.is_over:  # no fetch will tell that the step is over
                self.steps.meter.close_step()

    def _use(self, optimizer: Any) -> None:
        """Its state is large, so it is held weakly. Its parameters are the model's."""
        self._parameters = SimpleNamespace(param_groups=optimizer.param_groups)
        self._optimizer = weakref.ref(optimizer) if hasattr(optimizer, "step") else lambda: None

    def _clipping_covers(self, optimizer: Any) -> bool:
        clipped, self._clipped = self._clipped, None
        if clipped is None:
            return self.strategy.is_sharded
        if self.steps.is_sampled:
            self._covers.clear()
        if (key := (id(optimizer), len(clipped))) not in self._covers:
            trained = (weight for weight in parameters_of(optimizer) if weight.requires_grad)
            self._covers[key] = self.strategy.is_sharded or set(clipped).issuperset(trained)
        return self._covers[key]

    def cannot_guard(self, cause: str) -> None:
        if self._first_time(cause):
            message, action = f"Non-finite gradients cannot be seen, because {cause}.", "No update is skipped there."
            options: dict[str, Any] = {"severity": "info", "advice": "Nothing needs to change."}
            self.report(finding("correction-unavailable", None, message, action, unchecked="gradients", **options))

"""Where a script has code of its own in a Trainer. What such code does is not guessed, so nothing is proven there."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from transformers import Trainer

from observatory.compat import transformers as compat
from observatory.compat.torch import (
    backward_hooks,
    comm_hooks,
    global_backward_hooks,
    gradient_hooks,
    post_accumulate_hooks,
)
from observatory.core.authorship import is_library_code
from observatory.core.patching import Call, Patches
from observatory.integrations.torch.optimizers import has_users_hook, user_code_in_step
from observatory.integrations.transformers import facts
from observatory.integrations.transformers.targets import EVENTS

_IN_TRAINING = [event for event in EVENTS if event not in ("on_init_end", "on_train_begin")]


class TrainerUserCode:
    """The engine's `UserCode`."""

    def __init__(self, trainer: Callable[[], Any]) -> None:
        self._trainer = trainer

    def in_batches(self) -> str | None:
        return self._overridden(compat.PREPARE_INPUTS)

    def in_micro_batch(self) -> str | None:
        return self._overridden("training_step")

    def in_forward(self) -> str | None:
        return self._overridden("compute_loss")

    def in_loss(self) -> str | None:
        return self.in_forward() or (None if self._trainer().compute_loss_func is None else "compute_loss_func")

    def in_clipping(self) -> str | None:
        trainer = self._trainer()
        return _in_methods(trainer, *compat.CLIPPING) or _in_methods(trainer.accelerator, "clip_grad_norm_")

    def in_optimizer_step(self, after_too: bool = True) -> str | None:
        return user_code_in_step(self._trainer().optimizer, facts.torch_optimizer(self._trainer()), after_too)

    def between_steps(self) -> str | None:
        in_step = _in_methods(self._trainer(), "training_step") or self.in_optimizer_step()
        return in_step or self._in_callbacks(_IN_TRAINING)

    def between_loss_and_update(self, has_tensor_hook: bool) -> str | None:
        """That may rescale the gradient of a loss before the optimizer applies it."""
        trainer = self._trainer()
        return (
            _in_methods(trainer, "training_step")
            or _in_methods(trainer.accelerator, "backward")
            or self.in_clipping()
            or self._in_callbacks(("on_substep_end", "on_pre_optimizer_step"))
            or self.in_optimizer_step(after_too=False)
            or (None if all(map(is_library_code, comm_hooks(trainer.model_wrapped))) else "a communication hook")
            or ("a gradient hook" if has_tensor_hook or has_users_hook(_gradient_hooks(trainer.model)) else None)
        )

    def _overridden(self, method: str) -> str | None:
        """Also by a library's subclass of Trainer."""
        return f"this Trainer's {method}" if compat.overrides(self._trainer(), method) else None

    def _in_callbacks(self, events: Iterable[str]) -> str | None:
        for callback, event in itertools.product(self._trainer().callback_handler.callbacks, events):
            if hasattr(callback, event) and not is_library_code(getattr(callback, event)):
                return f"{type(callback).__name__}.{event}"
        return None


def steps_as_stock(trainer: Any) -> bool:
    """Whether training_step runs Trainer's own code alone, which leaves the Trainer's attributes as they are."""
    methods = (getattr(trainer, name, None) for name in ("training_step", "compute_loss", compat.PREPARE_INPUTS))
    is_stock = all(is_library_code(method, ("transformers",)) for method in methods)
    keeps_past = getattr(trainer.args, "past_index", -1) >= 0
    return trainer.__class__ is Trainer and is_stock and not keeps_past and trainer.compute_loss_func is None


@contextlib.contextmanager
def noting_tensor_hooks(hooks: list[object]) -> Iterator[None]:
    """Those on a loss or an activation cannot be found afterwards."""

    def register_hook(call: Call, tensor: Tensor, hook: object) -> Any:
        hooks.append(hook)
        return call(tensor, hook)

    with Patches() as patches:
        patches.wrap_class(Tensor, "register_hook", register_hook)
        yield


def _in_methods(owner: object, *names: str) -> str | None:
    methods = ((name, getattr(owner, name)) for name in names if hasattr(owner, name))
    return next((f"{type(owner).__name__}.{name}" for name, method in methods if not is_library_code(method)), None)


def _gradient_hooks(model: Any) -> Iterator[Any]:
    yield from global_backward_hooks()
    for module in model.modules():
        yield from backward_hooks(module)
    for weight in model.parameters():
        yield from (gradient_hooks(weight), post_accumulate_hooks(weight))

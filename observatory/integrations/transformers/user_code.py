"""Where code of the user's can reach the gradients. What such code does is not guessed, so nothing is proven there."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn.modules import module as module_globals
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from observatory.core.authorship import LIBRARIES, is_library_code
from observatory.core.patching import Call, Patches
from observatory.integrations.transformers import adapter

# Those that `optim=` names. They apply a gradient as it is.
_OPTIMIZERS = LIBRARIES | {
    *("apex", "apollo_torch", "bitsandbytes", "galore_torch", "grokadamw", "lomo_optim", "optimi", "schedulefree"),
    *("torch_npu", "torch_xla", "torchao", "torchdistx"),
}
_WITH_GRADIENTS = ("on_substep_end", "on_pre_optimizer_step")


def in_optimizer_step(trainer: Any, after_too: bool = True) -> str | None:
    """Names the user's code that runs in `optimizer.step()`, if there is any."""
    optimizer = adapter.torch_optimizer(trainer)
    if not (is_library_code(trainer.optimizer.step, _OPTIMIZERS) and is_library_code(optimizer.step, _OPTIMIZERS)):
        return f"{type(optimizer).__name__}.step"
    hooks = [_global_optimizer_pre_hooks, getattr(optimizer, "_optimizer_step_pre_hooks", None)]
    if after_too:
        hooks += _global_optimizer_post_hooks, getattr(optimizer, "_optimizer_step_post_hooks", None)
    return "a step hook of the optimizer" if _has_users_hook(hooks) else None


def in_callbacks(trainer: Any, events: Iterable[str]) -> str | None:
    """Names a callback's handler for one of these events that is the user's."""
    for callback, event in itertools.product(trainer.callback_handler.callbacks, events):
        handler = getattr(callback, event, None)
        if not (handler is None or handler is adapter.NO_HANDLER or is_library_code(handler)):
            return f"{type(callback).__name__}.{event}"
    return None


def in_methods(owner: object, *names: str) -> str | None:
    """Names one of these methods that the user has overridden or patched."""
    methods = ((name, getattr(owner, name)) for name in names if hasattr(owner, name))
    return next((f"{type(owner).__name__}.{name}" for name, method in methods if not is_library_code(method)), None)


@contextlib.contextmanager
def noting_tensor_hooks(hooks: list[object]) -> Iterator[None]:
    """Those on a loss or an activation cannot be found afterwards."""

    def register_hook(call: Call, tensor: Tensor, hook: object) -> Any:
        hooks.append(hook)
        return call(tensor, hook)

    with Patches() as patches:
        patches.wrap_class(Tensor, "register_hook", register_hook)
        yield


def between_loss_and_update(trainer: Any, has_tensor_hook: bool) -> str | None:
    """Names the user's code that may rescale the gradient of a loss before the optimizer applies it."""
    return (
        in_methods(trainer, "training_step", "_clip_grad_norm", "_get_grad_norm")
        or in_methods(trainer.accelerator, "backward", "clip_grad_norm_")
        or in_callbacks(trainer, _WITH_GRADIENTS)
        or in_optimizer_step(trainer, after_too=False)
        or ("a gradient hook" if has_tensor_hook or _has_users_hook(_gradient_hooks(trainer.model)) else None)
    )


def _gradient_hooks(model: Any) -> Iterator[Any]:
    yield from (module_globals._global_backward_hooks, module_globals._global_backward_pre_hooks)
    for module in model.modules():
        yield from (module._backward_hooks, module._backward_pre_hooks)
    for weight in model.parameters():
        yield from (weight._backward_hooks, weight._post_accumulate_grad_hooks)


def _has_users_hook(tables: Iterable[Any]) -> bool:
    return not all(is_library_code(hook) for table in tables if table for hook in table.values())

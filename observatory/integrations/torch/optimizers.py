"""What is known of an optimizer's own `step`."""

from collections.abc import Iterable
from typing import Any

from torch.optim import LBFGS, Rprop

from observatory.compat.torch import global_step_hooks, step_hooks
from observatory.core.authorship import LIBRARIES, is_library_code

# Those that Trainer's `optim=` names. They apply a gradient as it is.
_KNOWN = LIBRARIES | {
    *("apex", "apollo_torch", "bitsandbytes", "galore_torch", "grokadamw", "lomo_optim", "optimi", "schedulefree"),
    *("torch_npu", "torch_xla", "torchao", "torchdistx"),
}
_CLOSURE_FIRST = ("observatory", "torch", "transformers", "bitsandbytes")


def user_code_in_step(outer: Any, optimizer: Any, after_too: bool = True) -> str | None:
    """Names code that may change the gradients within a step. `outer` is `optimizer`, or a wrapper around it."""
    if not (is_library_code(outer.step, _KNOWN) and is_library_code(optimizer.step, _KNOWN)):
        return f"{type(optimizer).__name__}.step"
    if after_too and isinstance(optimizer, Rprop):  # it takes the sign, and that of NaN is 0
        return "Rprop.step"
    before, after = zip(global_step_hooks(), step_hooks(optimizer), strict=True)
    return "a step hook of the optimizer" if has_users_hook((*before, *after) if after_too else before) else None


def calls_closure_first(optimizer: Any) -> bool:
    """Whether `step(closure)` is the same as `closure()` and then `step()`."""
    may_repeat = isinstance(optimizer, LBFGS) or isinstance(getattr(optimizer, "optim", None), LBFGS)
    is_known = is_library_code(optimizer.step, _CLOSURE_FIRST)
    return is_known and not may_repeat and not has_users_hook((global_step_hooks()[0], step_hooks(optimizer)[0]))


def has_users_hook(tables: Iterable[Any]) -> bool:
    return not all(is_library_code(hook) for table in tables if table for hook in table.values())


def parameters_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def unwrapped(optimizer: Any) -> Any:
    """Without accelerate's wrappers."""
    while type(optimizer).__module__.startswith("accelerate.") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def steps_taken(optimizer: Any) -> int:
    """By its state. 0 for one that keeps no count, as SGD does."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    return int(next((count for count in counts if count is not None), 0))

"""What can be known of a run's arguments from its model and its optimizers."""

from collections.abc import Sequence
from typing import Any

from observatory.integrations.torch.optimizers import unwrapped


def of_model(model: Any) -> dict[str, Any]:
    name = getattr(getattr(model, "config", None), "name_or_path", None)
    adapters = getattr(model, "peft_config", None)
    known = {"model": name if name and isinstance(name, str) else type(model).__name__}
    return known | ({"peft_config": adapters} if isinstance(adapters, dict) else {})


def of_optimizers(optimizers: Sequence[Any]) -> dict[str, Any]:
    """The first one's settings, under Trainer's name for the learning rate, and those of any others beside them."""
    first, *others = [_of_optimizer(unwrapped(optimizer)) for optimizer in optimizers] or [{}]
    return first | ({"other_optimizers": others} if others else {})


def _of_optimizer(optimizer: Any) -> dict[str, Any]:
    group: dict[str, Any] = next(iter(optimizer.param_groups), {})
    settings = {name: group.get(name, value) for name, value in getattr(optimizer, "defaults", {}).items()}
    rate = group.get("initial_lr", settings.pop("lr", None))  # a warmup has set `lr` itself to 0
    rate = group.get("max_lr", rate)  # OneCycleLR
    return {"optimizer": type(optimizer).__name__, "learning_rate": rate} | settings

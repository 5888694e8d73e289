"""Changes to the learning-rate schedule of a run that is about to begin."""

import warnings
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from observatory.core.batch_config import interval_steps


def set_length(trainer: Any, total: int, last_step: int) -> None:
    """`last_step` differs from `total` once a run has changed its shape."""
    state = trainer.state
    state.max_steps = last_step
    for name in ("logging_steps", "eval_steps", "save_steps"):
        setting = getattr(trainer.args, name)
        if setting is not None and 0 < setting < 1:
            setattr(state, name, interval_steps(setting, total))
    for callback in trainer.callback_handler.callbacks:
        if getattr(callback, "training_bar", None) is not None:  # drawn already, if we were added late
            callback.training_bar.total = last_step


def rebuild(trainer: Any, total: int) -> None:
    step = getattr(trainer.lr_scheduler, "last_epoch", 0)
    for group in trainer.optimizer.param_groups:
        group["lr"] = group.get("initial_lr", group["lr"])
    trainer.lr_scheduler = None
    trainer.create_scheduler(total)
    trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
    shift(trainer.lr_scheduler, step)


def shift(scheduler: Any, steps: int) -> bool:
    """Moves a schedule, and sets the rate that belongs there. Only one that is a function of the step can be moved."""
    if not isinstance(scheduler, LambdaLR):
        return False
    scheduler.last_epoch = max(scheduler.last_epoch + steps, 0) - 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no optimizer step came first
        scheduler.step()
    return True

"""Trainer's private names, and what can be had only from inside its loop. All differences between releases are here."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from types import FrameType
from typing import Any

import transformers.trainer
from transformers import Trainer

from observatory.core.frames import locals_of

TRAINING_LOOP = "_inner_training_loop"
RUN_EPOCH = "_run_epoch"  # since 5.0
AFTER_STEP = "_maybe_log_save_evaluate"
PREPARE_INPUTS = "_prepare_inputs"
COUNT_LABELS = "_get_num_items_in_batch"  # since 4.57
CLIPPING = ("_clip_grad_norm", "_get_grad_norm")  # since 5.0
MIXED_MESH_CLIPPING = "_mixed_mesh_grad_norm"  # for sharded weights beside whole ones, as with LoRA; since 5.0
MOVE_MODEL = "_move_model_to_device"
EVALUATE = "_evaluate"
RANK_METRICS = "_determine_best_metric"
REPORT_TO_SEARCH = "_report_to_hp_search"
OUTPUT_DIR = "_get_output_dir"
SAVE_CHECKPOINT = "_save_checkpoint"
SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"
LOAD_WEIGHTS = "_load_from_checkpoint"
AFTER_LOADING_WEIGHTS = "_issue_warnings_after_load"
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
LOAD_CALLBACK_STATE = "_load_callback_state"
LOAD_RANDOM_STATE = "_load_rng_state"
LOAD_BEST_MODEL = "_load_best_model"


@dataclass(frozen=True)
class TrainerPlan:
    """What Trainer's own loop has decided. It keeps these in local variables, under these names in every release."""

    train_dataloader: Any
    max_steps: int
    num_update_steps_per_epoch: int
    num_train_epochs: int
    resume_from_checkpoint: str | None
    trial: Any
    ignore_keys_for_eval: Any
    start: tuple[int, int] | None  # the epoch and the batches of it that are done. None until the loop knows.


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame
        frame = frame.f_back


def find_trainer(state: object) -> Any:
    """Callbacks are not handed their Trainer, but it is always up the stack."""
    owners = (locals_of(frame).get("self") for frame in _frames())
    return next((owner for owner in owners if isinstance(owner, Trainer) and vars(owner).get("state") is state), None)


def running_methods(trainer: Any) -> dict[str, dict[str, Any]]:
    """The local variables of those of Trainer's own methods that are running now."""
    stock = (frame for frame in _frames() if frame.f_code.co_filename == transformers.trainer.__file__)
    return {frame.f_code.co_name: local for frame in stock if (local := locals_of(frame)).get("self") is trainer}


def plan_of(trainer: Any) -> TrainerPlan | None:
    """None if the loop that runs is not Trainer's own, or is not as we know it."""
    local, names = running_methods(trainer).get(TRAINING_LOOP), [field.name for field in fields(TrainerPlan)][:-1]
    if local is None or overrides(trainer, RUN_EPOCH) or not local.keys() >= set(names):
        return None
    knows_start = local.keys() >= {"epochs_trained", "steps_trained_in_current_epoch"}
    start = (local["epochs_trained"], local["steps_trained_in_current_epoch"]) if knows_start else None
    return TrainerPlan(**{name: local[name] for name in names}, start=start)


def overrides(trainer: Any, method: str) -> bool:
    return getattr(type(trainer), method, None) is not getattr(Trainer, method, None)


def batch_size(trainer: Any) -> int:
    """As the loop has it, which `auto_find_batch_size` and a resume can make differ from the arguments'."""
    return int(trainer._train_batch_size)


def has_built_scheduler(trainer: Any) -> bool:
    return bool(trainer._created_lr_scheduler)


def ranks_with_own_rows(trainer: Any, ranks: int) -> int:
    for kind in ("tp", "cp", "sp"):  # the ranks of such a group share their rows
        ranks = max(ranks // getattr(trainer, f"get_{kind}_size", lambda: 1)(), 1)
    return ranks


def set_step(trainer: Any, step: int) -> None:
    """Before the first step of a resumed run."""
    trainer.state.global_step = trainer._globalstep_last_logged = step
    if hasattr(trainer, "_initial_global_step"):
        trainer._initial_global_step = step


def output_dir(trainer: Any, trial: Any) -> Path:
    return Path(trainer._get_output_dir(trial))


def save_checkpoint(trainer: Any, trial: Any) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, trial)


def load_random_state(trainer: Any, checkpoint: str | None) -> None:
    trainer._load_rng_state(checkpoint)


def evaluate_and_rank(trainer: Any, plan: TrainerPlan) -> None:
    """As the loop does at the end of an epoch. Early stopping goes by the ranking."""
    metrics = trainer._evaluate(plan.trial, plan.ignore_keys_for_eval)
    trainer._determine_best_metric(metrics=metrics, trial=plan.trial)


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    return trainer._prepare_inputs(batch)


def generation_options(trainer: Any) -> dict[str, Any]:
    """Those of Seq2SeqTrainer's evaluation under way."""
    return dict(getattr(trainer, "_gen_kwargs", {}))


def unsaved_keys(model: Any) -> Any:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def given_loss_function(model: Any) -> Any:
    """What was assigned to `model.loss_function`, if anything."""
    return vars(model).get("_loss_function")


def dtype_keyword(model: Any) -> str:
    """Of `from_pretrained`. It was renamed in 4.56."""
    return "torch_dtype" if "torch_dtype" in vars(model.config) else "dtype"

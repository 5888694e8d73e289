"""Which of Trainer's calls is which stage."""

from enum import Enum, auto
from typing import Any, NamedTuple

import accelerate.data_loader
from transformers import TrainerCallback

from observatory.compat import transformers as compat
from observatory.distributed.strategy import Strategy
from observatory.engine.order import Stage


class TrainerStage(Enum):
    """The stages that only Trainer's own plugins wrap. The arguments that are not named here are Trainer's."""

    CHOOSE_CHECKPOINT = auto()  # (resume_from_checkpoint) -> what train() gets for it
    CREATE_ACCELERATOR = auto()  # each trial of a search gets a new one, within train()
    MOVE_MODEL = auto()  # (model)
    LOAD_WEIGHTS = auto()  # (resume_from_checkpoint)
    AFTER_LOADING_WEIGHTS = auto()  # (load_result)
    TRAINING_LOOP = auto()
    WRAP_MODEL = auto()  # (model)
    CREATE_SCHEDULER = auto()  # (num_training_steps)
    LOAD_CALLBACK_STATE = auto()
    LOAD_RANDOM_STATE = auto()
    LOSS = auto()
    AFTER_STEP = auto()  # which logs, evaluates and saves
    EVALUATE = auto()
    CHANGE_CALLBACKS = auto()
    TRAIN_START_CALLBACKS = auto()
    EPOCH_START_CALLBACKS = auto()
    STEP_END_CALLBACKS = auto()
    METRICS_CALLBACKS = auto()  # (metrics)
    LOG_CALLBACKS = auto()  # (logs)
    EPOCH_END_CALLBACKS = auto()
    TRAIN_END_CALLBACKS = auto()
    OTHER_CALLBACKS = auto()


CALLBACK_EVENTS: dict[Enum, tuple[str, ...]] = {
    TrainerStage.TRAIN_START_CALLBACKS: ("on_train_begin",),
    TrainerStage.EPOCH_START_CALLBACKS: ("on_epoch_begin",),
    Stage.STEP_START_CALLBACKS: ("on_step_begin",),
    Stage.MICRO_BATCH_CALLBACKS: ("on_substep_end",),
    Stage.PRE_OPTIMIZER_CALLBACKS: ("on_pre_optimizer_step",),
    TrainerStage.STEP_END_CALLBACKS: ("on_step_end",),
    TrainerStage.METRICS_CALLBACKS: ("on_evaluate", "on_predict"),
    TrainerStage.LOG_CALLBACKS: ("on_log",),
    Stage.SAVE_CALLBACKS: ("on_save",),
    TrainerStage.EPOCH_END_CALLBACKS: ("on_epoch_end",),
    TrainerStage.TRAIN_END_CALLBACKS: ("on_train_end",),
}
FOURTH_ARGUMENT: dict[Enum, str] = {TrainerStage.METRICS_CALLBACKS: "metrics", TrainerStage.LOG_CALLBACKS: "logs"}
EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_STAGED = {name for names in CALLBACK_EVENTS.values() for name in names}
CALLBACK_EVENTS[TrainerStage.OTHER_CALLBACKS] = tuple(name for name in EVENTS if name not in _STAGED)

# For each stage: the methods, and the leading arguments that we read, by the names that Trainer gives them.
_OF_TRAINER: dict[Enum, tuple[str, ...]] = {
    Stage.FETCH: ("get_batch_samples", "epoch_iterator", "num_batches"),
    Stage.MICRO_BATCH: ("training_step", "model", "inputs"),
    Stage.LOG: ("log",),
    Stage.EVAL_BATCH: ("prediction_step", "model", "inputs"),
    Stage.SAVE_CHECKPOINT: (compat.SAVE_CHECKPOINT, "model", "trial"),
    Stage.LOAD_OPTIMIZER: (compat.LOAD_OPTIMIZER,),
    Stage.LOAD_BEST_MODEL: (compat.LOAD_BEST_MODEL,),
    TrainerStage.CREATE_ACCELERATOR: ("create_accelerator_and_postprocess",),
    TrainerStage.MOVE_MODEL: (compat.MOVE_MODEL, "model"),
    TrainerStage.LOAD_WEIGHTS: (compat.LOAD_WEIGHTS, "resume_from_checkpoint"),
    TrainerStage.AFTER_LOADING_WEIGHTS: (compat.AFTER_LOADING_WEIGHTS, "load_result"),
    TrainerStage.TRAINING_LOOP: (compat.TRAINING_LOOP,),
    TrainerStage.LOAD_CALLBACK_STATE: (compat.LOAD_CALLBACK_STATE,),
    TrainerStage.LOAD_RANDOM_STATE: (compat.LOAD_RANDOM_STATE, "checkpoint"),
    TrainerStage.LOSS: ("compute_loss", "model", "inputs"),
    TrainerStage.AFTER_STEP: (compat.AFTER_STEP,),
    TrainerStage.EVALUATE: (compat.EVALUATE,),
}


class Target(NamedTuple):
    owner: object
    name: str
    reads: tuple[str, ...] = ()


def targets_of(stage: Enum, trainer: Any, strategy: Strategy) -> list[Target]:
    """But for those of an optimizer, and STORE_OUTPUTS, whose objects come and go."""
    accelerator = trainer.accelerator
    if stage in _OF_TRAINER:
        name, *reads = _OF_TRAINER[stage]
        return [Target(trainer, name, tuple(reads))]
    if stage in CALLBACK_EVENTS:
        reads = ["args", "state", "control"] + ([FOURTH_ARGUMENT[stage]] if stage in FOURTH_ARGUMENT else [])
        return [Target(trainer.callback_handler, name, tuple(reads)) for name in CALLBACK_EVENTS[stage]]
    match stage:
        case Stage.MOVE_BATCH:
            return [Target(accelerate.data_loader, "send_to_device", ("tensor",))]
        case Stage.BACKWARD:
            return [Target(accelerator, "backward", ("loss",))]
        case Stage.CLIP:
            clipping = Target(accelerator, "clip_grad_norm_", ("parameters", "max_norm"))
            return [clipping, *_if_present(trainer, compat.MIXED_MESH_CLIPPING)]
        case Stage.UPDATE_IN_BACKWARD:
            return [Target(*method) for method in strategy.updates_in_backward()]
        case Stage.COLLECTIVE:  # counting the labels of a step is such a call
            own = (Target(*method) for method in strategy.collectives())
            return [Target(accelerator, "gather"), Target(accelerator, "reduce"), *own]
        case Stage.COUNT_LABELS:
            return _if_present(trainer, compat.COUNT_LABELS)
        case Stage.PREPROCESS_OUTPUTS:
            return _if_present(trainer, "preprocess_logits_for_metrics")
        case TrainerStage.WRAP_MODEL:
            return [Target(accelerator, "prepare_model", ("model",))]
        case TrainerStage.CREATE_SCHEDULER:
            names = ("create_scheduler", "create_optimizer_and_scheduler")
            return [Target(trainer, name, ("num_training_steps",)) for name in names]
        case TrainerStage.CHANGE_CALLBACKS:
            names = ("add_callback", "pop_callback", "remove_callback")  # type: ignore[assignment]
            return [Target(trainer.callback_handler, name) for name in names]
    return []


def _if_present(owner: object, name: str) -> list[Target]:
    return [] if getattr(owner, name, None) is None else [Target(owner, name)]

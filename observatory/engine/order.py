"""The order of a training step, and the order of the plugins.

A loop emits events, which plugins hear (`on_...`), and passes its calls through stages, which plugins wrap (capitals):

    on_attach, on_before_train, on_train_start, on_optimizer_change
    for each epoch:
        on_epoch_start
        for each step:
            on_step_start
            FETCH                       the step's micro-batches, each through MOVE_BATCH
            STEP_START_CALLBACKS
            for each micro-batch:
                MICRO_BATCH             the forward pass, on_before_backward, and
                    BACKWARD
                MICRO_BATCH_CALLBACKS   after all but the last
            CLIP
            PRE_OPTIMIZER_CALLBACKS
            OPTIMIZER_STEP              the loop's optimizer with its gradient scaler, and in that
                APPLY_UPDATE            the torch optimizer's own step
            on_step_end
            LOG; EVAL_BATCH for each batch, then on_evaluation_end; SAVE_CHECKPOINT, SAVE_CALLBACKS
        on_epoch_end
    LOAD_BEST_MODEL, on_train_end; or else on_exception

A hand-written loop, with or without Accelerate, and Lightning's have the same events. There the micro-batch is the
script's own lines, and the stages come as it makes the calls:

    FETCH, FORWARD, BACKWARD for each micro-batch; CLIP, OPTIMIZER_STEP for each optimizer; LOG, SAVE_CHECKPOINT

A diffusers pipeline has stages of its own (`PipelineStage`, in integrations/diffusers/loop.py). Its call is:

    on_component_added, on_call_start
    CALL
        COMPONENT                       the text encoder
        for each denoising step:
            COMPONENT, SCHEDULER_STEP
        COMPONENT                       the VAE's decode
        after running out of memory: on_attempt_failed, on_retry, and all of that again
"""

from enum import Enum, auto


class Stage(Enum):
    """A wrapper is called with `call` and the arguments that are named here, and passes any further ones on."""

    __hash__ = object.__hash__  # each call looks its stage up, and Enum's own hash is written in Python

    FETCH = auto()  # (iterator, count) -> the micro-batches, and the count of their labels
    ITERATE = auto()  # (loader) -> its iterator. Only in an Accelerate loop.
    MOVE_BATCH = auto()  # (batch) -> the batch on the device
    STEP_START_CALLBACKS = auto()
    MICRO_BATCH = auto()  # (batch) -> its loss, detached
    FORWARD = auto()  # a call of a trained model, in a loop that has no MICRO_BATCH
    BACKWARD = auto()  # (loss)
    MICRO_BATCH_CALLBACKS = auto()
    CLIP = auto()  # (parameters, max_norm, norm_type=2) -> the gradient norm
    PRE_OPTIMIZER_CALLBACKS = auto()
    OPTIMIZER_STEP = auto()
    APPLY_UPDATE = auto()
    UPDATE_IN_BACKWARD = auto()  # where the strategy steps by itself, within BACKWARD
    COLLECTIVE = auto()  # any other call that waits for the other ranks
    LOG = auto()

    EVAL_BATCH = auto()  # (batch) -> its loss and its outputs
    COUNT_LABELS = auto()  # within EVAL_BATCH
    PREPROCESS_OUTPUTS = auto()  # (the tensors of a batch): the user's own function
    STORE_OUTPUTS = auto()  # keeps a batch's outputs for the metrics

    SAVE_CHECKPOINT = auto()
    SAVE_CALLBACKS = auto()
    LOAD_OPTIMIZER = auto()  # from a checkpoint
    LOAD_BEST_MODEL = auto()
    OPTIMIZER_STATE_DICT = auto()
    OPTIMIZER_LOAD_STATE_DICT = auto()  # (state_dict)


# Plugins hear each event from the top down. Their wrappers nest from the top outwards: the first is closest to the
# framework's own call. A loop runs those that it has use for. A star marks a correction of an integration's.
# A base class stands for all its subclasses.
PLUGINS = (
    "SaveOnSignal",  # it may save as a step starts, so no other has begun that step
    "Profiler",  # early too, so that a trace has whole steps
    "EpochPauses",
    # Where the weights are. The model is placed before anything looks at it.
    "OffloadFallback",  # *
    "ParkedComponents",  # * It hides them from each attempt to move a pipeline.
    "GroupOffloadRepair",  # *
    "StreamedSteps",  # it replaces the clipping, so all other wrappers must lie around it
    # Memory that is reclaimed between steps is reclaimed before anything is copied for the next.
    "PressureWatch",
    "BatchTransfer",
    "RankWait",
    # What a replay must repeat lies within it.
    "LossWeight",  # *
    "TransformersMemory",  # *
    "OperatorRetry",  # the first remedy, so an error reaches the replay only if this cannot help
    "MemoryPlan",
    "MemoryBreakdown",
    "OomRecovery",
    "EvaluationRecovery",
    "PipelineRecovery",
    # The guard's own work is booked to the optimizer, and a skipped update is still timed.
    "GradientGuard",
    "StepTimer",
    "PipelineTimer",
    # Outside the guard: they see each step, and a stale NaN is cleared before it could be judged.
    "ParameterWatch",
    "StaleGradients",
    "RowTap",
    "DataCheck",
    "RunCheck",
    "FatalOom",
    "KernelWatch",
    "EarlierRuns",
    "EvaluationLosses",
    "PlacementTable",  # *
    "LoadedWeights",  # *
    "TornCheckpoints",  # *
    "OverriddenArguments",  # *
    "SideWorkTimer",
    "TrainerLogs",  # *
    "StreamedRanks",  # outside the timer, whose phase tells it the loop's clipping from the user's
    # Steps and data. Each builds on the one before, and the idle micro-batches of LastUpdate reach nothing above.
    "StepAccounting",  # *
    "LastUpdate",  # *
    "DataloaderCheckpoint",  # *
    "ExactResume",  # *
    "AccelerateResume",  # *
    "WeightGuard",  # outside all that write into a checkpoint, since it may move that checkpoint aside
    "Audit",  # *
    "GcPacing",  # late, so that it freezes nothing that the others let go between steps
    "TrainerEvents",  # * It emits the events, which come before and after all that the others wrap.
)

# A wrapper that nests at another plugin's place. This one starts each step and counts what was really fetched, so it
# lies within the corrections of steps and data.
NESTED_AT: dict[tuple[str, Enum], str] = {("TrainerEvents", Stage.FETCH): "StepTimer"}

# Their wrappers do the loop's own work, so their out-of-memory errors are the loop's. After any other wrapper's, the
# call goes on without that wrapper.
RAISING_OOM = (
    *("OffloadFallback", "ParkedComponents", "GroupOffloadRepair", "StreamedSteps", "BatchTransfer", "LossWeight"),
    *("OomRecovery", "EvaluationRecovery", "PipelineRecovery", "StreamedRanks", "LastUpdate", "ExactResume"),
    *("TransformersMemory", "OperatorRetry", "MemoryPlan", "AccelerateResume"),
)

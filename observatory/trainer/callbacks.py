"""The callbacks. They hold settings and name parts; all state lives in a session, so they pickle and can be reused."""

from typing import Any, ClassVar

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from observatory.runtime import installed
from observatory.trainer import entry
from observatory.trainer.accounting.audit import Audit
from observatory.trainer.accounting.bookmarking import Bookmarking
from observatory.trainer.accounting.loaded_weights import LoadedWeights
from observatory.trainer.accounting.loss_weight import LossWeight
from observatory.trainer.accounting.overridden import OverriddenArguments
from observatory.trainer.accounting.resume import ExactResume
from observatory.trainer.accounting.steps import StepAccounting
from observatory.trainer.accounting.torn import TornCheckpoints
from observatory.trainer.accounting.windows import WholeWindows
from observatory.trainer.memory.evaluation import EvaluationRecovery
from observatory.trainer.memory.fatal import FatalOom
from observatory.trainer.memory.gc_pacing import GcPacing
from observatory.trainer.memory.kernel_watch import KernelWatch
from observatory.trainer.memory.pressure import PressureWatch
from observatory.trainer.memory.recovery import OomRecovery
from observatory.trainer.memory.retained import EarlierRuns
from observatory.trainer.memory.transfer import BatchTransfer
from observatory.trainer.part import Part
from observatory.trainer.placement.fallback import OffloadFallback
from observatory.trainer.placement.streamed_steps import StreamedRanks, StreamedSteps
from observatory.trainer.updates.evaluation import EvaluationLosses
from observatory.trainer.updates.gradients import GradientGuard
from observatory.trainer.updates.parameters import ParameterWatch
from observatory.trainer.updates.stale_gradients import StaleGradients
from observatory.trainer.updates.weights import WeightGuard


class _Member(TrainerCallback):
    """It passes its events on, since a user may mix it with a callback of their own."""

    observatory_parts: ClassVar[tuple[type[Part], ...]] = ()

    def __init__(self, **settings: object) -> None:
        """Each setting is also an OBSERVATORY_* variable, and the keyword wins. See docs/settings.md."""
        self.settings = installed.settings(settings)
        entry.before_run(self.observatory_parts, self.settings)

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        entry.adopt(state)
        entry.before_run(self.observatory_parts, self.settings)
        return super().on_init_end(args, state, control, **kwargs)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> Any:
        entry.join_training(state)
        return super().on_train_begin(args, state, control, **kwargs)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> Any:
        entry.join_evaluation(state)
        return super().on_prediction_step(args, state, control, **kwargs)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        entry.warn_if_left_out(state)
        return super().on_log(args, state, control, **kwargs)


class TelemetryCallback(_Member):
    """Measures and exports, and changes nothing. Every other callback does this too."""


class StepAccountingCallback(_Member):
    """Makes a run take the steps, and see the rows, that its arguments promise, also across a resume."""

    observatory_parts = (
        StepAccounting,
        WholeWindows,
        Bookmarking,
        ExactResume,
        OverriddenArguments,
        LoadedWeights,
        TornCheckpoints,
        LossWeight,
        Audit,
    )


class UpdateGuardCallback(_Member):
    """Keeps non-finite gradients out of the weights, and names updates that are too large or never happen."""

    observatory_parts = (GradientGuard, WeightGuard, ParameterWatch, StaleGradients, EvaluationLosses, LossWeight)


class MemoryGuardCallback(_Member):
    """Reclaims memory under pressure, names leaks, survives out-of-memory errors, and streams what does not fit."""

    observatory_parts = (
        PressureWatch,
        OomRecovery,
        BatchTransfer,
        EvaluationRecovery,
        FatalOom,
        KernelWatch,
        EarlierRuns,
        OffloadFallback,
        StreamedSteps,
        StreamedRanks,
    )


class GcCallback(_Member):
    """Moves garbage collections to step boundaries where their pauses cost over 1% of the time."""

    observatory_parts = (GcPacing,)


class ObservatoryCallback(_Member):
    """The whole suite: `Trainer(..., callbacks=[ObservatoryCallback()])`."""

    observatory_parts = (
        *StepAccountingCallback.observatory_parts,
        *UpdateGuardCallback.observatory_parts,
        *MemoryGuardCallback.observatory_parts,
        *GcCallback.observatory_parts,
    )

"""The callbacks. They hold settings and name parts; all state lives in a session, so they pickle and can be reused."""

from typing import TYPE_CHECKING, Any, ClassVar

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from observatory.core.keywords import SettingsKeywords, takes_settings
from observatory.integrations.transformers import entry
from observatory.integrations.transformers.accounting.audit import Audit
from observatory.integrations.transformers.accounting.bookmarking import Bookmarking
from observatory.integrations.transformers.accounting.loaded_weights import LoadedWeights
from observatory.integrations.transformers.accounting.loss_weight import LossWeight
from observatory.integrations.transformers.accounting.overridden import OverriddenArguments
from observatory.integrations.transformers.accounting.resume import ExactResume
from observatory.integrations.transformers.accounting.steps import StepAccounting
from observatory.integrations.transformers.accounting.torn import TornCheckpoints
from observatory.integrations.transformers.accounting.windows import WholeWindows
from observatory.integrations.transformers.memory.evaluation import EvaluationRecovery
from observatory.integrations.transformers.memory.fatal import FatalOom
from observatory.integrations.transformers.memory.gc_pacing import GcPacing
from observatory.integrations.transformers.memory.kernel_watch import KernelWatch
from observatory.integrations.transformers.memory.pressure import PressureWatch
from observatory.integrations.transformers.memory.recovery import OomRecovery
from observatory.integrations.transformers.memory.retained import EarlierRuns
from observatory.integrations.transformers.memory.transfer import BatchTransfer
from observatory.integrations.transformers.part import Part
from observatory.integrations.transformers.placement.fallback import OffloadFallback
from observatory.integrations.transformers.placement.streamed_steps import StreamedRanks, StreamedSteps
from observatory.integrations.transformers.updates.evaluation import EvaluationLosses
from observatory.integrations.transformers.updates.gradients import GradientGuard
from observatory.integrations.transformers.updates.parameters import ParameterWatch
from observatory.integrations.transformers.updates.stale_gradients import StaleGradients
from observatory.integrations.transformers.updates.weights import WeightGuard
from observatory.runtime import installed

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Member(TrainerCallback):
    """It passes its events on, since a user may mix it with a callback of their own."""

    observatory_parts: ClassVar[tuple[type[Part], ...]] = ()

    @takes_settings
    def __init__(self, **settings: "Unpack[SettingsKeywords]") -> None:
        """Each setting is also an OBSERVATORY_* variable, and the keyword wins."""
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
    """Measures and exports, and changes nothing. Every other callback does this too.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[TelemetryCallback()])
        ```
    """


class StepAccountingCallback(_Member):
    """Makes a run take the steps, and see the rows, that its arguments promise, also across a resume.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[StepAccountingCallback()])
        ```
    """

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
    """Keeps non-finite gradients out of the weights, and reports updates that are too large or never happen.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[UpdateGuardCallback(max_skips=3)])
        ```
    """

    observatory_parts = (GradientGuard, WeightGuard, ParameterWatch, StaleGradients, EvaluationLosses, LossWeight)


class MemoryGuardCallback(_Member):
    """Reclaims memory under pressure, reports leaks, survives out-of-memory errors, and offloads what does not fit.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[MemoryGuardCallback(exact=True)])
        ```
    """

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
    """Moves garbage collections to step boundaries where their pauses cost over 1% of the time.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[GcCallback()])
        ```
    """

    observatory_parts = (GcPacing,)


class ObservatoryCallback(_Member):
    """Measures a Trainer run, corrects its steps and resumes, and guards its updates and memory: all callbacks in one.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[ObservatoryCallback()])
        ```
    """

    observatory_parts = (
        *StepAccountingCallback.observatory_parts,
        *UpdateGuardCallback.observatory_parts,
        *MemoryGuardCallback.observatory_parts,
        *GcCallback.observatory_parts,
    )

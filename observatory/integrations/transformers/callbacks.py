"""The callbacks. They hold settings and name plugins. All state lives in those, so they pickle and can be reused."""

from typing import TYPE_CHECKING, Any, ClassVar

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from observatory.core.keywords import SettingsKeywords, takes_settings
from observatory.engine.training_plugin import Plugins
from observatory.integrations.transformers import entry, plugins
from observatory.runtime import installed

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Member(TrainerCallback):
    """It passes its events on, since a user may mix it with a callback of their own."""

    observatory_plugins: ClassVar[Plugins] = ()

    @takes_settings
    def __init__(self, **settings: "Unpack[SettingsKeywords]") -> None:
        """Each setting is also an OBSERVATORY_* variable, and the keyword wins."""
        self.settings = installed.settings(settings)
        entry.before_run(self.observatory_plugins, self.settings)

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        entry.adopt(state)
        entry.before_run(self.observatory_plugins, self.settings)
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

    observatory_plugins = plugins.STEP_ACCOUNTING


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

    observatory_plugins = plugins.UPDATE_GUARD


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

    observatory_plugins = plugins.MEMORY_GUARD


class GcCallback(_Member):
    """Freezes long-lived objects where full garbage collections keep walking them, so that those pauses are short.

    Args:
        **settings: Any of `SettingsKeywords`. Each wins over its `OBSERVATORY_*` variable.

    Raises:
        SettingsError: A setting has an unknown name or a value that cannot be used.

    Example:
        ```python
        trainer = Trainer(model, args, train_dataset=data, callbacks=[GcCallback()])
        ```
    """

    observatory_plugins = plugins.GC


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

    observatory_plugins = (*plugins.STEP_ACCOUNTING, *plugins.UPDATE_GUARD, *plugins.MEMORY_GUARD, *plugins.GC)

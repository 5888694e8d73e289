"""Which plugins a Trainer's callbacks ask for, and with which settings. `engine/order.py` has their order."""

from typing import Any

from observatory.core.settings import Settings
from observatory.data import checks as batch_checks
from observatory.engine.training_plugin import Plugins, TrainingPlugin
from observatory.guards import checks as weight_checks
from observatory.guards.evaluation import EvaluationLosses
from observatory.guards.gradients import GradientGuard
from observatory.guards.parameters import ParameterWatch
from observatory.guards.stale_gradients import StaleGradients
from observatory.guards.weights import WeightGuard
from observatory.integrations.torch import rows
from observatory.integrations.transformers import data_checks, memory, run_checks
from observatory.integrations.transformers.events import TrainerEvents
from observatory.integrations.transformers.logs import TrainerLogs
from observatory.integrations.transformers.loss.weight import LossWeight
from observatory.integrations.transformers.members import ours_among
from observatory.integrations.transformers.placement.fallback import OffloadFallback
from observatory.integrations.transformers.placement.table import PlacementTable
from observatory.integrations.transformers.preemption import TrainerSaveOnSignal
from observatory.integrations.transformers.resume.dataloader_checkpoint import DataloaderCheckpoint
from observatory.integrations.transformers.resume.exact import ExactResume
from observatory.integrations.transformers.resume.loaded_weights import LoadedWeights
from observatory.integrations.transformers.resume.overridden import OverriddenArguments
from observatory.integrations.transformers.resume.torn import TornCheckpoints
from observatory.integrations.transformers.steps.accounting import StepAccounting
from observatory.integrations.transformers.steps.audit import Audit
from observatory.integrations.transformers.steps.last_update import LastUpdate
from observatory.memory.gc_pacing import GcPacing
from observatory.memory.plugins import IN_ANY_LOOP, WITH_REPLAY
from observatory.telemetry.epoch_pauses import EpochPauses
from observatory.telemetry.profiler import Profiler
from observatory.telemetry.rank_wait import RankWait
from observatory.telemetry.side_work import SideWorkTimer
from observatory.telemetry.step_timer import StepTimer

ALWAYS: Plugins = (
    *(TrainerEvents, StepTimer, SideWorkTimer, RankWait, PlacementTable),
    *(TrainerLogs, TrainerSaveOnSignal, Profiler, EpochPauses),
)
STEP_ACCOUNTING: Plugins = (
    *(StepAccounting, LastUpdate, LossWeight, Audit),
    *(DataloaderCheckpoint, ExactResume, OverriddenArguments, LoadedWeights, TornCheckpoints),
)
UPDATE_GUARD: Plugins = (
    *(GradientGuard, WeightGuard, ParameterWatch, StaleGradients, EvaluationLosses, LossWeight),
    *(*rows.PLUGINS, *batch_checks.PLUGINS, *data_checks.PLUGINS, *weight_checks.PLUGINS, *run_checks.PLUGINS),
)
MEMORY_GUARD: Plugins = (*IN_ANY_LOOP, *WITH_REPLAY, OffloadFallback, *memory.PLUGINS)
GC: Plugins = (GcPacing,)


def wanted_by(trainer: Any) -> dict[type[TrainingPlugin], Settings]:
    """Each once, with the settings of the callbacks that ask for it."""
    wanted: dict[type[TrainingPlugin], list[Settings]] = {}
    for callback in ours_among(trainer):
        for plugin in (*ALWAYS, *callback.observatory_plugins):
            wanted.setdefault(plugin, []).append(callback.settings)
    return {plugin: Settings.merged(settings) for plugin, settings in wanted.items()}

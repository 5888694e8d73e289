"""The plugins of a hand-written loop. `engine/order.py` has their order."""

from observatory.data import checks as batch_checks
from observatory.engine.training_plugin import Plugins
from observatory.guards import checks as weight_checks
from observatory.guards.gradients import GradientGuard
from observatory.guards.weights import WeightGuard
from observatory.integrations.torch import rows
from observatory.integrations.torch.parameters import ScriptParameterWatch
from observatory.integrations.torch.timer import ScriptTimer
from observatory.memory.gc_pacing import GcPacing
from observatory.memory.plugins import IN_ANY_LOOP
from observatory.telemetry.epoch_pauses import EpochPauses
from observatory.telemetry.profiler import Profiler
from observatory.telemetry.rank_wait import RankWait

IN_EVERY_LOOP: Plugins = (
    *(ScriptTimer, RankWait, GradientGuard, WeightGuard, ScriptParameterWatch, GcPacing, Profiler, EpochPauses),
    *IN_ANY_LOOP,
    *rows.PLUGINS,
    *batch_checks.PLUGINS,
    *weight_checks.PLUGINS,
)

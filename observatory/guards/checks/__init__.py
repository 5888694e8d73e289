"""Checks of the weights and the updates, in any loop. One check is one file."""

from observatory.engine.training_plugin import Plugins
from observatory.guards.checks.lightning import ReversedMonitor
from observatory.guards.checks.nonfinite_origin import NonFiniteOrigin
from observatory.guards.checks.ranks_drifted import RankDrift
from observatory.guards.checks.updates_lost import LostUpdates
from observatory.guards.checks.weights_not_saved import UnsavedWeights

PLUGINS: Plugins = (NonFiniteOrigin, LostUpdates, RankDrift, UnsavedWeights, ReversedMonitor)

"""Checks of the weights and the updates, in any loop. One check is one file."""

from observatory.engine.training_plugin import Plugins
from observatory.guards.checks.nonfinite_origin import NonFiniteOrigin

PLUGINS: Plugins = (NonFiniteOrigin,)

"""Checks of what the batches hold, in any loop. One check is one file."""

from observatory.engine.training_plugin import Plugins

PLUGINS: Plugins = ()

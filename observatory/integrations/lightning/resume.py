"""Checks Lightning's own resume, and leaves it as it is."""

from observatory.engine.training_plugin import Plugins

PLUGINS: Plugins = ()

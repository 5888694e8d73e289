"""Checks of Trainer's checkpoints and arguments."""

from observatory.engine.training_plugin import Plugins

PLUGINS: Plugins = ()

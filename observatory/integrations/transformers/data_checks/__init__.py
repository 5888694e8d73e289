"""Checks of the data that need Trainer, and what Trainer knows for the others."""

from observatory.engine.training_plugin import Plugins

PLUGINS: Plugins = ()

"""What recovering from an out-of-memory error needs to know of transformers."""

from observatory.engine.training_plugin import Plugins

PLUGINS: Plugins = ()

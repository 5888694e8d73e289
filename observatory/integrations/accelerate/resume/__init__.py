"""Resuming an Accelerate loop in mid-epoch, through `save_state` and `load_state`."""

from observatory.engine.training_plugin import Plugins
from observatory.integrations.accelerate.resume.plugin import AccelerateResume

PLUGINS: Plugins = (AccelerateResume,)

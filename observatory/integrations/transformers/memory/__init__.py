"""What recovering from an out-of-memory error needs to know of transformers."""

from observatory.engine.training_plugin import Plugins
from observatory.integrations.transformers.memory.arguments import AdvisedArguments

PLUGINS: Plugins = (AdvisedArguments,)

"""Checks of the data that need Trainer, and what Trainer knows for the others."""

from observatory.engine.training_plugin import Plugins
from observatory.integrations.transformers.data_checks.known import KnownToTrainer
from observatory.integrations.transformers.data_checks.label_shift import LabelShift

PLUGINS: Plugins = (KnownToTrainer, LabelShift)

"""Checks of Trainer's checkpoints and arguments."""

from observatory.engine.training_plugin import Plugins
from observatory.integrations.transformers.run_checks.adapter_saves import TrainerAdapterSaves
from observatory.integrations.transformers.run_checks.another_run import OtherRunsCheckpoint
from observatory.integrations.transformers.run_checks.best_metric import ReversedBestMetric

PLUGINS: Plugins = (OtherRunsCheckpoint, ReversedBestMetric, TrainerAdapterSaves)

"""The run of a Trainer's call."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from observatory.core.settings import Settings
from observatory.engine.training_plugin import TrainingPlugin
from observatory.integrations.torch.arguments import of_model
from observatory.integrations.transformers.members import ours_among
from observatory.runtime import ambient
from observatory.runtime.identity import RankInfo, open_run
from observatory.runtime.run import Run


def start_run(trainer: Any, kind: str, plugins: Mapping[type[TrainingPlugin], Settings]) -> Run:
    args, settings = trainer.args, _settings_of_run(trainer, plugins)
    output_dir = Path(args.output_dir or ".").absolute()
    name = (args.run_name if args.run_name != args.output_dir else None) or output_dir.name
    rank_info = RankInfo(args.process_index, max(args.local_process_index, 0), args.world_size)
    uses_wandb = any(
        ancestor.__name__ == "WandbCallback"
        for callback in trainer.callback_handler.callbacks
        for ancestor in type(callback).__mro__
    )
    checks = {plugin.checks: plugin.title for plugin in plugins if plugin.checks}
    opener = partial(open_run, kind, name, settings, args.device, rank_info, output_dir, uses_wandb, checks)
    return ambient.begin(partial(opener, partial(_arguments, trainer)))


def _arguments(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    return of_model(trainer.model) | {field.name: vars(args).get(field.name) for field in fields(args)}


def _settings_of_run(trainer: Any, plugins: Mapping[type[TrainingPlugin], Settings]) -> Settings:
    """A run only watches if none of its plugins corrects."""
    callbacks = ours_among(trainer)
    settings = Settings.merged(callback.settings for callback in callbacks)
    modes = {plugins[plugin].mode for callback in callbacks for plugin in callback.observatory_plugins}
    return replace(settings, mode="fix") if "fix" in modes else settings

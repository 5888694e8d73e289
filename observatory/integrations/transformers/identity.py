"""The run of a Trainer's call."""

from functools import partial
from pathlib import Path
from typing import Any

from observatory.core.settings import Settings
from observatory.integrations.transformers.members import wanted_parts
from observatory.runtime import ambient
from observatory.runtime.identity import RankInfo, open_run
from observatory.runtime.run import Run


def start_run(trainer: Any, kind: str, settings: Settings) -> Run:
    args = trainer.args
    output_dir = Path(args.output_dir or ".").absolute()
    name = (args.run_name if args.run_name != args.output_dir else None) or output_dir.name
    rank_info = RankInfo(args.process_index, max(args.local_process_index, 0), args.world_size)
    uses_wandb = any(
        ancestor.__name__ == "WandbCallback"
        for callback in trainer.callback_handler.callbacks
        for ancestor in type(callback).__mro__
    )
    checks = {part.checks: part.title for part in wanted_parts(trainer) if part.checks}
    return ambient.begin(
        partial(open_run, kind, name, settings, args.device, rank_info, output_dir, uses_wandb, checks)
    )

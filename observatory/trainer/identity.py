"""The name, id and folder of a run."""

import os
import secrets
import time
from collections import Counter
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

from observatory.core.events import RunInfo
from observatory.core.settings import Settings
from observatory.core.version import VERSION
from observatory.runtime import Run
from observatory.trainer import ranks

_calls: Counter[str] = Counter()


def start_run(trainer: Any, kind: str, settings: Settings) -> Run:
    args, started = trainer.args, time.time()
    output_dir = Path(args.output_dir or ".").absolute()
    named = args.run_name if args.run_name != args.output_dir else None
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(started))}-{kind}-{secrets.token_hex(3)}"
    if args.world_size > 1:
        _calls[kind] += 1
        run_id = ranks.agree(f"run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{kind}/{_calls[kind]}", run_id)
    versions = {module.__name__: str(module.__version__) for module in (torch, transformers, accelerate)}
    info = RunInfo(
        run_id,
        str(settings.run_name or named or output_dir.name),
        kind,
        started,
        args.process_index,
        max(args.local_process_index, 0),
        args.world_size,
        str(args.device),
        settings.mode,
        {"observatory": VERSION} | versions,
    )
    uses_wandb = any(
        ancestor.__name__ == "WandbCallback"
        for callback in trainer.callback_handler.callbacks
        for ancestor in type(callback).__mro__
    )
    return Run(info, settings, (settings.dir or output_dir / "_observatory") / run_id, args.device, uses_wandb)

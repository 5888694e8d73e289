"""The id, rank and folder of a run."""

import os
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from observatory.core.arguments import recordable
from observatory.core.events import RunInfo
from observatory.core.privacy import redacted
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled
from observatory.core.version import VERSION
from observatory.distributed import ranks
from observatory.runtime.inbox import failure_of
from observatory.runtime.run import Run, open_runs

FOLDER = "_observatory"
_calls: Counter[str] = Counter()


class RankInfo(NamedTuple):
    rank: int
    local_rank: int
    world_size: int

    @classmethod
    def alone(cls) -> "RankInfo":
        """Each process has its own pipelines, but must not take another's port."""
        return cls(0, cls.from_launcher().local_rank, 1)

    @classmethod
    def from_launcher(cls) -> "RankInfo":
        try:
            return cls(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")))
        except (KeyError, ValueError):
            return cls(0, 0, 1)


def open_run(
    kind: str,
    name: str,
    settings: Settings,
    device: torch.device,
    rank_info: RankInfo,
    output_dir: Path = Path(),
    uses_wandb: bool = False,
    checks: dict[str, str] | None = None,
    arguments: Callable[[], object] = dict,
) -> Run:
    """`name` and `output_dir` give way to the settings."""
    for other in open_runs() if kind == "train" else ():
        if other.end_by_owner:  # a hand-written loop, whose end no call marks
            other.end_by_owner(None, False)
    started = time.time()
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(started))}-{kind}-{secrets.token_hex(3)}"
    if rank_info.world_size > 1 and kind != "load":  # ranks need not load equally often
        _calls[kind] += 1
        run_id = ranks.agree(f"run/{ranks.attempt()}/{kind}/{_calls[kind]}", run_id)
    libraries = (sys.modules.get(name) for name in ("torch", "transformers", "accelerate", "diffusers"))
    versions = {"observatory": VERSION} | {
        m.__name__: str(m.__version__) for m in libraries if m and hasattr(m, "__version__")
    }
    recorded, fault = {}, None
    try:
        recorded = recordable(arguments())
    except Exception as error:
        reraise_if_signalled(error)
        fault = failure_of("Recording the arguments", error)
    info = RunInfo(
        run_id,
        redacted(str(settings.run_name or name)),
        kind,
        started,
        *rank_info,
        str(device),
        settings.mode,
        versions,
        checks or {},
        recorded,
    )
    run = Run(info, settings, (settings.dir or output_dir.absolute() / FOLDER) / run_id, device, uses_wandb)
    if fault:
        run.report(fault)
    return run


def script_name() -> str:
    stem = Path(sys.argv[0]).stem if getattr(sys, "argv", None) else ""
    return stem if stem[:1].isalnum() else "python"

"""Which rank speaks for the job about something that one rank, or all, may have seen."""

import torch.distributed as dist

from observatory.core.events import RunInfo
from observatory.distributed import ranks


def claim(info: RunInfo, subject: str) -> bool:
    """The first to ask does. Without an answer from the store, rank 0 may be what has gone, so rank 1 speaks too."""
    if info.world_size == 1:
        return True

    def ask() -> str | None:
        try:
            return ranks.agree(f"speaker/{info.id}/{subject}", str(info.rank)) if dist.is_initialized() else None
        except ValueError:  # the process group was destroyed meanwhile
            return None

    first = ranks.briefly(ask, seconds=0.5)
    return info.rank <= 1 if first is None else first == str(info.rank)

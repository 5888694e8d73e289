"""Notes that ranks leave for each other in torch.distributed's store. No rank depends on another's being there."""

import json
import time
from typing import Any

import torch.distributed as dist

from observatory.compat.torch import default_store
from observatory.distributed import ranks


def post(key: str, note: Any) -> None:
    if dist.is_available() and dist.is_initialized():
        ranks.briefly(lambda: default_store().set(f"observatory/{key}", json.dumps(note)))


def read(key: str, deadline: float = 0.0) -> Any:
    """None if it has not been posted by that `time.monotonic()`, or if the store has gone with its rank."""
    while (text := ranks.briefly(lambda: ranks.look_up(key))) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return json.loads(text or "null")

"""Notes that ranks leave for each other in torch.distributed's store. No rank depends on another's being there."""

import json
from typing import Any

from observatory.compat.torch import default_store
from observatory.distributed import ranks


def post(key: str, note: Any) -> None:
    ranks.briefly(lambda: default_store().set(f"observatory/{key}", json.dumps(note)))


def read(key: str) -> Any:
    """None if it has not been posted, or if the store has gone with its rank."""
    return json.loads(ranks.briefly(lambda: ranks.look_up(key)) or "null")

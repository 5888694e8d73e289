"""Frees the ranks that wait in a collective for this one, which has failed but may live on."""

import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from observatory.compat.torch import collectives_in_flight
from observatory.distributed import ranks

_UNUSED_TAG = 0x0B5E
_PATIENCE = 2.0  # seconds in which no collective ends
_POLL = 0.02


def release_other_ranks() -> None:
    group: Any = dist.group.WORLD
    if "gloo" in dist.get_backend():
        _let_collectives_end()
        _close_connections(group)
    ranks.briefly(group.abort)  # under NCCL it can block, and the error must still reach the script


def _close_connections(group: Any) -> None:
    """gloo cannot abort, but it closes all its connections when a receive times out. That takes a peer still there."""
    rank, world = dist.get_rank(), dist.get_world_size()
    for distance in range(1, world):
        try:
            group.recv([torch.empty(1)], (rank + distance) % world, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return


def _let_collectives_end() -> None:
    """gloo may never wake a rank whose connection is cut in mid-transfer."""
    before, deadline = 0, 0.0
    while left := collectives_in_flight():
        if left != before:
            before, deadline = left, time.monotonic() + _PATIENCE
        elif time.monotonic() > deadline:
            return
        time.sleep(_POLL)

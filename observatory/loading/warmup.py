"""The allocator warmup asks for a whole model in one block. It is only an optimisation, so a load can go on without."""

import time
from collections import Counter
from typing import Any

import torch
from torch import nn

from observatory.compat.torch import empty_cache
from observatory.core.findings import finding
from observatory.core.oom import is_oom, requested_bytes
from observatory.core.patching import Call
from observatory.core.text import size
from observatory.loading import moves
from observatory.probes import census, devices
from observatory.runtime import ambient

TITLE = "Watching the allocator warmup"
_SWITCH = "warmup"
_PROBES = 10
_MOST_BLOCKS = 256


def around_warmup(call: Call, model: nn.Module, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    # A fault in the diagnosis must not decide whether the load goes on.
    wanted, began = ambient.observing(TITLE, _wanted, model, device_map) or {}, time.time()

    def report(error: BaseException | None) -> None:
        moves.report(
            "warmup", type(model).__name__, "", ", ".join(map(str, wanted)), sum(wanted.values()), began, error
        )

    try:
        call(model, device_map, *args, **kwargs)
    except Exception as error:
        ambient.observing(TITLE, report, error)
        if not is_oom(error):
            raise
        if wanted:
            ambient.observing(TITLE, _explain, wanted, requested_bytes(error))
        if not ambient.settings().allows(_SWITCH):
            raise
    else:
        if wanted:
            ambient.observing(TITLE, report, None)


def _wanted(model: nn.Module, device_map: dict[str, Any]) -> dict[torch.device, int]:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    wanted: Counter[torch.device] = Counter()
    for name, place in device_map.items():
        if name in tensors and str(place) not in ("cpu", "disk", "meta"):
            wanted[torch.device(place)] += census.bytes_of([tensors[name]])
    return dict(wanted)


def _explain(wanted: dict[torch.device, int], requested: int | None) -> None:
    """What the driver calls free is not believed: the bytes are really allocated, in one block and in several."""
    largest = {device: _largest_block(device, requested or amount) for device, amount in wanted.items()}
    device = min(largest, key=lambda device: largest[device] / wanted[device])
    requested, block = requested or wanted[device], largest[device]
    is_limit = _fits_in_blocks(device, requested, block)
    empty_cache(device)
    free, settings = devices.free_bytes(device), ambient.settings()
    cause = (
        "Smaller blocks do add up to it, so this is a limit on one allocation, and the device is not full."
        if is_limit
        else "Smaller blocks do not add up to it either, so the device is too full."
    )
    found = finding(
        "warmup-failed",
        None,
        f"The allocator warmup asked {device} for one block of {size(requested)}. It reports {size(free)} free, and "
        f"the largest block it gave was {size(block)}. {cause}",
        "The load goes on without the warmup." if settings.allows(_SWITCH) else settings.why_not(_SWITCH),
        advice=None if is_limit else 'Free the device, load in bfloat16, or pass device_map="auto".',
        corrected=settings.allows(_SWITCH),
        cause="allocation-limit" if is_limit else "device-full",
        requested_bytes=requested,
        free_bytes=free,
        largest_allocation_bytes=block,
    )
    ambient.tell(found)


def _largest_block(device: torch.device, refused: int) -> int:
    given = 0
    for _ in range(_PROBES):
        middle = (given + refused) // 2
        given, refused = (middle, refused) if _allocates(device, [middle]) else (given, middle)
    return given


def _fits_in_blocks(device: torch.device, amount: int, largest: int) -> bool:
    block = largest // 2
    whole, rest = divmod(amount, max(block, 1))
    return whole <= _MOST_BLOCKS and _allocates(device, [block] * whole + [rest])


def _allocates(device: torch.device, sizes: list[int]) -> bool:
    try:
        return len([torch.empty(amount, dtype=torch.uint8, device=device) for amount in sizes]) == len(sizes)
    except Exception as error:
        if not is_oom(error):
            raise
        return False
    finally:
        empty_cache(device)

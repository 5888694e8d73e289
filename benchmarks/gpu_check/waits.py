"""The device waits that Observatory adds to a steady step, in each loop."""

import functools

from benchmarks.gpu_check.results import FAILED, MET, MISSED, NOT_RUN
from benchmarks.gpu_check.watched import watched
from tests.gpu.sizes import DEVICE, ON_DEVICE
from tests.support import short_of_memory
from tests.support.waits import FUSED, LAST, OPTIMIZERS, is_supported, waits_a_step

LOOPS = short_of_memory.LOOPS | {"Trainer": functools.partial(short_of_memory.in_trainer, **ON_DEVICE)}


def _added(loop, optimizer):
    if not is_supported(optimizer, DEVICE):
        return NOT_RUN, "This torch lacks that optimizer on this device."
    stock = waits_a_step(LOOPS[loop], optimizer, False)[0]
    with watched({}, LAST + 1):
        ours = waits_a_step(LOOPS[loop], optimizer, {})[0]
    return MET if ours - stock <= (optimizer not in FUSED) else MISSED, f"{ours} a step, and stock {stock}"


def _sees_a_wait():
    """Or every count above would be zero, and every target met."""

    def reading(model, data, batch, ours, after_step, optimizer):
        def read(step):
            model.lm_head.weight.sum().item()
            after_step(step)

        return LOOPS["torch"](model.to(DEVICE), data, batch, ours, read, optimizer)

    without, with_one = (waits_a_step(loop, "fused AdamW", False)[0] for loop in (LOOPS["torch"], reading))
    return MET if with_one - without == 1 else FAILED, f"{with_one} a step with it, and {without} without"


def targets():
    cases = [(loop, optimizer) for loop in LOOPS for optimizer in ("fused AdamW", "AdamW")]
    cases += [("torch", optimizer) for optimizer in OPTIMIZERS if "AdamW" not in optimizer]
    found = {"The count sees a call of item()": _sees_a_wait}
    for loop, optimizer in cases:
        target = "no added wait" if optimizer in FUSED else "one added wait at most"
        found[f"{loop}, {optimizer}: {target}"] = functools.partial(_added, loop, optimizer)
    return found

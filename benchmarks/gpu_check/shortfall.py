"""The time of a step on a device that is too small, as a multiple of stock's on the whole device."""

import copy
import functools
import itertools
import statistics
import time

from benchmarks.gpu_check.results import MET, MISSED, REHEARSED
from benchmarks.gpu_check.watched import watched
from tests.gpu.sizes import ON_DEVICE, SIMULATED, gpu, limit, size
from tests.support import toys
from tests.support.short_of_memory import Denoiser, in_trainer

TIMED = size(20, 2)
WARM_UP, OUR_WARM_UP = size(5, 1), size(40, 1)  # by then the plan has chosen between offloading and recomputing
JOBS = {  # a model, and one batch
    "Llama": (lambda: toys.llama(size(16, 4), size(1024, 16), 0.1), lambda: toys.text(8, size(1024, 32))),
    "UNet": (lambda: Denoiser(size((128, 256), (8, 16))), lambda: toys.pictures(size(64, 8), size(64, 8))),
    "Large vocabulary": (
        lambda: toys.llama(size(8, 2), size(1024, 16), 0.1, vocab=size(128_000, 2048)),
        lambda: toys.text(4, size(1024, 64)),
    ),
}


@functools.lru_cache(1)
def _model(job):
    """A copy takes a fraction of the seconds that a new one does."""
    return JOBS[job][0]()


def _step_seconds(job, capacity, ours=False, **options):
    def note(step):
        gpu.synchronize()
        times.append(time.perf_counter())

    model, batch, times = copy.deepcopy(_model(job)), JOBS[job][1](), []
    steps = TIMED + (WARM_UP if ours is False else OUR_WARM_UP)
    limit(capacity)
    with watched(ours, steps):
        in_trainer(model, batch * steps, len(batch), ours, note, bf16=True, learning_rate=1e-5, **ON_DEVICE | options)
    return statistics.median(after - before for before, after in itertools.pairwise(times[-TIMED:]))


@functools.cache
def _stock(job):
    return _step_seconds(job, None), gpu.max_memory_allocated()


def _slowdown(job, share):
    stock, peak = _stock(job)
    slowdown = _step_seconds(job, share * peak, {"exact": True}) / stock
    remedies = toys.findings("oom-recovered")[-1]["evidence"]["remedies"] if toys.findings("oom-recovered") else []
    return slowdown, f"{slowdown:.2f} times stock's {1000 * stock:.0f} ms, by {', '.join(remedies) or 'no remedy'}"


def _verdict(is_met, figures):
    return (REHEARSED, "") if SIMULATED else (MET if is_met else MISSED, figures)


def _near(job):
    slowdown, figures = _slowdown(job, 0.9)
    return _verdict(slowdown <= 1.1, figures)


def _far(job):
    slowdown, figures = _slowdown(job, 0.6)
    checkpointed = _step_seconds(job, None, gradient_checkpointing=True) / _stock(job)[0]
    return _verdict(slowdown < checkpointed, f"{figures}; {checkpointed:.2f} with gradient checkpointing")


def targets():
    found = {}
    for job in JOBS:
        found[f"{job} at 90% of its peak: at most 1.1 times as long"] = functools.partial(_near, job)
        found[f"{job} at 60%: quicker than gradient checkpointing"] = functools.partial(_far, job)
    return found

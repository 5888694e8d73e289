"""Jobs that are large beside the CUDA allocator's segments and cuBLAS's workspaces, and a device made small.

`make gpu-rehearsal` runs the same tests on the simulated device, with small jobs.
"""

import contextlib
import gc

import torch

from tests.support import toys

SIMULATED = hasattr(torch, "npu")
gpu, DEVICE = (torch.npu, torch.device("npu", 0)) if SIMULATED else (torch.cuda, torch.device("cuda", 0))
# To find unused parameters DDP needs pinned memory, which the simulated device lacks.
ON_DEVICE = {"use_cpu": False, "ddp_find_unused_parameters": False if SIMULATED else None}
PLAN = {"batch": 16, "accumulate": 2, "max_steps": 4, "optim": "adamw_torch_fused", "learning_rate": 1e-4}


def size(real, simulated):
    return simulated if SIMULATED else real


def deep():
    """Its memory is mostly activations."""
    return toys.llama(size(8, 4), size(256, 16), 0.1)


def heavy():
    """Its memory is mostly weights: WEIGHTS."""
    return toys.llama(size(16, 8), size(1024, 128), 0.1)


WEIGHTS = size(642, 5.25) * toys.MIB
LENGTH = size(512, 32)
HEAVY = {"model": heavy, "data": toys.text(16, 16), "batch": 1}


def train(*extra, model=deep, data=None, **options):
    return toys.trained(model(), data or toys.text(128, LENGTH), *extra, **PLAN | ON_DEVICE | options)


def run(*extra, **options):
    return toys.weights(train(*extra, **options))


def roomy(*extra, **options):
    """A stock Trainer's weights, and its peak."""
    limit(None)
    return run(*extra, ours=False, **options), gpu.max_memory_allocated()


def limit(capacity):
    """Of this process's allocator. None lifts it."""
    gc.collect()
    gpu.empty_cache()
    gpu.reset_peak_memory_stats()
    if SIMULATED:
        torch.ops.simdev.set_limits(*[int(capacity or 4 << 30)] * 2)
    else:
        gpu.set_per_process_memory_fraction(1.0 if capacity is None else capacity / gpu.mem_get_info()[1])


@contextlib.contextmanager
def captured():
    """Captures its block as a CUDA graph, and replays that. The simulated device just runs it."""
    if SIMULATED:
        yield
        return
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        yield
    graph.replay()
    torch.cuda.synchronize()  # before the graph goes


def keep_busy(seconds):
    """The device, and not the host. The simulated one has no queue."""
    if not SIMULATED:
        torch.cuda._sleep(int(seconds * 1.5e9))

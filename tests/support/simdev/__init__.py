"""A simulated accelerator: a real second torch device whose kernels are the CPU's and whose memory runs out.

Install it before importing transformers or accelerate. That cannot be undone, so its tests have a process of their own.
It cannot show streams, pinned memory, several devices, transfer cost or kernel scratch memory.
"""

import gc
import importlib
import os
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension

from tests.support.simdev.collectives import ThroughTheHost

HERE = Path(__file__).parent
NAME = "npu"  # the one name that every supported transformers and accelerate accepts


def install():
    """Builds (once) and registers the device. Needs g++ and ninja."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    build = HERE.parents[2] / ".cache" / f"simdev-{torch.__version__}-py{sys.version_info.minor}"
    build.mkdir(parents=True, exist_ok=True)
    torch.utils.rename_privateuse1_backend(NAME)
    source = str(HERE / "device.cpp")
    cpp_extension.load("simdev", [source], extra_cflags=["-O1"], build_directory=str(build), is_python_module=False)
    torch._register_device_module(NAME, importlib.import_module(".backend", __name__))
    torch.utils.generate_methods_for_privateuse1_backend()
    torch.distributed.Backend.register_backend("hccl", ThroughTheHost, devices=[NAME])
    sys.path.append(str(HERE / "vendor"))  # a stand-in torch_npu package, which is what they look for
    return torch.device(NAME, 0)


def reset(capacity=4 << 30, max_alloc=None):
    """Starts the device afresh with this size and this largest single allocation."""
    start_threads_on(0)
    gc.collect()
    resize(capacity, max_alloc)
    fail_allocation(0)
    set_events()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    torch.accelerator.reset_accumulated_memory_stats()


def resize(capacity, max_alloc=None):
    torch.ops.simdev.set_limits(int(capacity), int(capacity if max_alloc is None else max_alloc))


def fail_allocation(nth):
    """Makes the nth allocation from now raise torch.OutOfMemoryError, once. 0 disarms."""
    torch.ops.simdev.fail_allocation(nth)


def set_events(lag_ms=0.0, stretch=1.0, keeps_time=True):
    """Events pass `lag_ms` after they are recorded, and report `stretch` times the host's time."""
    torch.ops.simdev.set_events(lag_ms, stretch, keeps_time)


def waits():
    """How often the host has done something that would wait for a real device."""
    return torch.ops.simdev.waits()


def driver_calls():
    """How often an event was recorded, read or destroyed, or the cache emptied."""
    return torch.ops.simdev.driver_calls()


def stray_calls():
    """Those of `driver_calls` that were made with another device as the current one."""
    return torch.ops.simdev.stray_calls()


def start_threads_on(index):
    """Sets the current device of each thread that has chosen none. Only device 0 holds tensors."""
    torch.ops.simdev.start_threads_on(index)


def allocations():
    return torch.accelerator.memory_stats()["allocation.all.allocated"]

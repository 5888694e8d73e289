"""What runs, in which order and for how long."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEST_TOOLS = ("pytest", "hypothesis")


@dataclass(frozen=True)
class Group:
    """One process: the tests of a file in tests/gpu whose names match `pattern`, or else a benchmark's module."""

    name: str
    file: str = ""
    pattern: str = ""
    module: str = ""
    packages: tuple[str, ...] = ()
    seconds: float = 200
    is_timed: bool = False  # so it has the GPU to itself

    @property
    def needs(self):
        return self.packages + (TEST_TOOLS if self.file else ())

    def command(self, lines):
        return [sys.executable, "-m", "benchmarks.gpu_check.worker", self.name, str(lines)]


GROUPS = [  # the riskiest first
    Group("assert", "test_measuring.py", "device_side_assert"),
    Group("graphs", "test_measuring.py", "captured"),
    Group("nccl", "test_nccl.py", "healthy|recovers_alone|resume"),
    Group("fsdp", "test_nccl.py", "fsdp"),
    Group("qlora", "test_adapters.py", packages=("peft",)),
    Group("nccl-faults", "test_nccl.py"),
    Group("waits", module="benchmarks.gpu_check.waits"),
    Group("loops", "test_loops.py"),
    Group("recovery", "test_memory.py", "does_not_fit|operator_retry|convolutions"),
    Group("streaming", "test_memory.py", "larger_than"),
    Group("placement", "test_memory.py", "device_map|warmup|paged"),
    Group("allocators", "test_memory.py", "another_allocator"),
    Group("memory", "test_memory.py"),
    Group("compile", "test_measuring.py", "compiled"),
    Group("clocks", "test_measuring.py", "runs_ahead|nvml", seconds=50, is_timed=True),
    Group("measuring", "test_measuring.py"),
    Group("pipelines", "test_pipelines.py", packages=("diffusers",)),
    Group("driver", "test_driver.py"),
    Group("step-cost", module="benchmarks.gpu_check.step_cost", seconds=180, is_timed=True),
    Group("shortfall", module="benchmarks.gpu_check.shortfall", seconds=270, is_timed=True),
]
BY_NAME = {group.name: group for group in GROUPS}


def group_of(file, test):
    """The first that matches, so each test runs once."""
    return next(group for group in GROUPS if group.file == file and re.search(group.pattern, test))

import ctypes
import subprocess
import sys

import pynvml
import pytest
import torch

from observatory.compat.dispatch import has_compiled
from tests.support import simdev


@pytest.fixture(autouse=True)
def fresh_device():
    for name in ("last_exc", "last_value", "last_traceback"):  # pytest keeps a failed test's frames there
        vars(sys).pop(name, None)
    if has_compiled():  # operator retry would stay off
        torch.compiler.reset()
    simdev.reset()
    assert torch.accelerator.memory_allocated() < 1 << 16, "an earlier test still holds device memory"


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = simdev.HERE.parent / "nvml.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def nvml_stub(nvml_library):
    """The real bindings, on a stand-in for the driver's library."""
    pynvml.nvmlLib, before = nvml_library, pynvml.nvmlLib
    yield
    pynvml.nvmlLib = before
    pynvml._nvmlGetFunctionPointer_cache.clear()


@pytest.fixture
def replay_alone(monkeypatch):
    """As for an error that the remedies before the replay cannot get over."""
    monkeypatch.setenv("OBSERVATORY_DISABLE", "retry-operator,sliced-loss")

import os
import sys

import pytest
import torch

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def whole_gpu(uninstalled, request):
    # Not at the top: pytest loads this file before the simulated device is installed.
    from observatory.compat.dispatch import has_compiled
    from tests.gpu.sizes import SIMULATED, limit, size
    from tests.support import processes

    if SIMULATED:
        if request.node.get_closest_marker("cuda_only"):
            pytest.skip("the simulated device cannot run it")
    elif torch.cuda.is_available():
        torch.cuda.init()
    else:
        pytest.skip("needs a CUDA device")
    libraries = size("tests.support.quiet", "benchmarks.simulated")
    processes._CONTEXT.set_forkserver_preload(["tests.gpu.forkable", libraries, "tests.support.toys"])
    if has_compiled():  # operator retry would stay off
        torch.compiler.reset()
    limit(None)
    torch.use_deterministic_algorithms(True)
    yield
    # Before the next test's set-up freezes them, and with them their device memory.
    for name in ("last_exc", "last_value", "last_traceback"):  # pytest keeps a failed test's frames there
        vars(sys).pop(name, None)
    if not SIMULATED:
        torch.cuda.set_sync_debug_mode("default")
    torch.use_deterministic_algorithms(False)

import collections
import gc
import multiprocessing.util
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

DEVICE_TESTS = Path(__file__).parent / "device"


def pytest_addoption(parser):
    parser.addoption("--simulated-device", action="store_true", help="run tests/device, which needs its own process")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_only: a GPU test that the rehearsal on the simulated device leaves out")
    multiprocessing.util.get_temp_dir()  # now, since the path of a test's own folder is too long for a socket
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job is started ignoring it
    for ignored in (signal.SIGQUIT, signal.SIGHUP):  # likewise, and under nohup
        signal.signal(ignored, signal.SIG_DFL)
    if config.getoption("numprocesses", None):  # xdist's workers run the tests, and would wait for these imports
        return
    if config.getoption("--simulated-device"):
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        from tests.support import simdev

        simdev.install()
    import hypothesis

    import tests.support.quiet  # noqa: F401

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        return (DEVICE_TESTS in collection_path.parents) != config.getoption("--simulated-device") or None
    return None


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        if item.get_closest_marker("torchscript") and not hasattr(sys.modules["torch"].jit, "script"):
            item.add_marker(pytest.mark.skip("this torch has no TorchScript"))
        if item.get_closest_marker("thinned"):
            if cases[item.function] % 3:
                item.add_marker("newest_only")
            cases[item.function] += 1


@pytest.fixture
def uninstalled():
    """Ends install(), and the runs of pipelines that a cycle has kept alive."""
    import observatory

    yield
    observatory.uninstall()
    gc.collect()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, caplog, request):
    import torch
    from accelerate.state import AcceleratorState, GradientState

    from tests.support.quiet import freeze_new_modules

    freeze_new_modules()
    torch.default_generator.manual_seed(0)  # so that no test depends on which ran before it
    before = dict(os.environ)
    for name in before:
        if name.startswith(("OBSERVATORY_", "OTEL_")):
            del os.environ[name]
    os.environ["OBSERVATORY_DIR"] = str(tmp_path / "records")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    os.environ.clear()  # transformers 4.x leaves ACCELERATE_MIXED_PRECISION behind
    os.environ.update(before)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    # A part that fails turns itself off, and so could hide from any test.
    if not request.node.get_closest_marker("breaks_a_part"):
        assert not [
            record.getMessage() for record in caplog.get_records("call") if "probe-failed" in record.getMessage()
        ]

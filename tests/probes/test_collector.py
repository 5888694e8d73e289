"""Timing the garbage collector."""

import ctypes
import gc
import os
import signal
from functools import partial

import pytest

from observatory.probes.collector import GcProbe


def test_ctrl_c_in_a_gc_pause_is_not_lost(request):
    others, gc.callbacks[:] = gc.callbacks[:], []  # hypothesis leaves one in Python, which would lose it
    request.addfinalizer(partial(gc.callbacks.extend, others))

    class Garbage:
        # Sends the signal from within the pause. Unlike os.kill, it leaves running the handler to the interpreter.
        __del__ = staticmethod(partial(ctypes.CDLL(None).kill, os.getpid(), int(signal.SIGINT)))

    probe = GcProbe()
    try:
        with pytest.raises(KeyboardInterrupt):
            garbage = Garbage()
            garbage.itself = garbage
            del garbage
            gc.collect()
            os.kill(os.getpid(), 0)
        seconds, cycles = probe.seconds, probe.take()
    finally:
        probe.close()
    [full] = [cycle for cycle in cycles if cycle.generation == 2]
    assert full.collected > 0
    assert probe.seconds >= seconds >= full.end - full.start > 0

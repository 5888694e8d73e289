"""Keeps a DataLoader's forked workers alive through a signal to the whole process group, as torchrun sends.

torch would otherwise raise in the middle of the step, for the worker that has died.
"""

import os
import signal
import threading
from collections.abc import Sequence

from observatory.compat.loader_workers import WORKER_SIGNALS
from observatory.core.patching import Call, Patches


def shield_workers(numbers: Sequence[int], patches: Patches) -> None:
    def in_worker(call: Call) -> None:
        call()
        for number in numbers:
            if number != signal.SIGTERM:
                signal.signal(number, lambda *_: None)  # SIG_IGN would pass to the programs that it starts
            elif hasattr(signal, "sigtimedwait"):
                signal.pthread_sigmask(signal.SIG_BLOCK, [number])
                threading.Thread(target=_obey, args=(os.getppid(),), name="observatory-signal", daemon=True).start()

    patches.hook(*WORKER_SIGNALS, in_worker)


def _obey(parent: int) -> None:
    """The loader ends its workers with SIGTERM too, and only a thread that waits for a signal learns its sender."""
    while os.getppid() == parent:
        if (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == parent:
            break
    os._exit(0)

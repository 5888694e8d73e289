"""Which process writes a record, and whether it still lives."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

import psutil

from observatory.core.record_format import Writer


def this_writer(heartbeat: float) -> Writer:
    return Writer(os.getpid(), _age_mark(psutil.Process()), _machine(), heartbeat)


def is_alive(writer: Writer) -> bool | None:
    """None where its pid means nothing: on another machine, or in another container."""
    if writer.machine != _machine():
        return None
    try:
        process = psutil.Process(writer.pid)
        return _is_same_age(_age_mark(process), writer.created) and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        return False
    except psutil.AccessDenied:
        return None


def is_same_process(one: Writer, other: Writer) -> bool:
    return (one.machine, one.pid) == (other.machine, other.pid) and _is_same_age(one.created, other.created)


def _is_same_age(one: float, other: float) -> bool:
    return abs(one - other) < 2


def _age_mark(process: psutil.Process) -> float:
    # On Linux the start time moves with the wall clock; its distance from the boot does not.
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


def _machine() -> str:
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks += [os.readlink("/proc/self/ns/pid"), Path("/proc/sys/kernel/random/boot_id").read_text()]
    return hashlib.sha256("".join(marks).encode()).hexdigest()[:16]

"""A run is heard from, however rarely it steps or reads the host."""

import time

from observatory.runtime import worker
from tests.support.servers import eventually, free_port, get
from tests.support.toys import AfterStep, Toy, rows, trained


def test_the_heartbeat_goes_on_within_a_step(monkeypatch):
    def heartbeat():
        lines = get(f"http://127.0.0.1:{port}/metrics").splitlines()
        return max((float(line.split()[-1]) for line in lines if line.startswith("observatory_heartbeat")), default=0)

    def rest(step, control):
        for _ in range(4):  # more than the events of the run's start account for
            began = time.time()
            beats.append(eventually(lambda began=began: heartbeat() > began, seconds=15))

    monkeypatch.setattr(worker, "_HEARTBEAT_EVERY", 0.0)
    monkeypatch.setattr(worker, "TICK", 0.05)
    port, beats = free_port(), []
    trained(
        Toy(), rows(2), AfterStep(rest), ours={"prometheus_port": port, "sample_interval": 3600, "stall_after": 3600}
    )
    assert len(beats) == 4

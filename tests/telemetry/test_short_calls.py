"""A script that calls predict() again and again, while a destination is slow or dead."""

import atexit
import logging
import os
import shutil
import threading
from pathlib import Path

import pytest

from tests.support import processes
from tests.support.servers import Collector, eventually
from tests.support.toys import Toy, report, rows, trainer, warnings

pytestmark = pytest.mark.newest_only


def held_until(released):
    """A collector's `status`."""
    return iter(lambda: released.wait() and 200, None)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("observatory")]


def test_a_slow_collector_is_soon_waited_for_only_at_the_exit():
    after_the_first, after_the_last, after_the_exit, warned = processes.apart(predict_and_exit)
    assert (after_the_first, after_the_last < 6, after_the_exit, warned) == (1, True, 6, [])


def predict_and_exit():
    built, exports = trainer(Toy(), rows(2)), []
    with Collector(delay=0.4) as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        for _ in range(6):
            built.predict(rows(2))
            assert (report()["status"], report()["samples"]) == ("finished", 2)
            exports.append(len(collector.metrics))
        atexit._run_exitfuncs()
        return exports[0], exports[-1], len(collector.metrics), warnings()


def test_a_gateway_that_hangs_is_told_of_once_holds_few_connections_and_may_come_back():
    connections, logged, in_the_record, dropped, afterwards = processes.apart(predict_while_it_hangs)
    assert (connections <= 10, logged, in_the_record, dropped > 0, afterwards) == (True, 1, ["export-failed"], True, [])


def predict_while_it_hangs():
    logged, released = [], threading.Event()
    logging.getLogger("observatory").addFilter(logged.append)
    with Collector(held_until(released)) as gateway:
        built = trainer(Toy(), rows(2), ours={"pushgateway_url": gateway.url})
        for _ in range(30):
            built.predict(rows(2))
        meanwhile = len(gateway.pushes), len(logged), warnings(), report()["dropped_events"]
        released.set()
        eventually(lambda: not our_threads())
        built.predict(rows(2))
        assert eventually(lambda: len(gateway.pushes) > meanwhile[0])
        return *meanwhile, warnings()


def test_an_export_that_fails_after_the_call_does_not_bring_back_a_deleted_record():
    assert not processes.apart(delete_the_record_at_once)


def delete_the_record_at_once():
    with Collector(500, delay=0.7) as gateway:
        built = trainer(Toy(), rows(2), ours={"pushgateway_url": gateway.url})
        for _ in range(4):
            built.predict(rows(2))
        shutil.rmtree(records := Path(os.environ["OBSERVATORY_DIR"]))
        assert our_threads()
        eventually(lambda: not our_threads())
    return records.exists()

"""What Observatory adds to each of many short predict() calls, while a collector is quick, slow or dead."""

import os
import socket
import statistics
import tempfile
import time

import tests.support.quiet  # noqa: F401

# isort: split
from tests.support import toys
from tests.support.servers import Collector

CALLS = 200


def milliseconds_a_call(ours, url=""):
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
    trainer, data, times = toys.trainer(toys.Toy(), toys.rows(4), ours=ours), toys.rows(4), []
    for _ in range(CALLS):
        began = time.perf_counter()
        trainer.predict(data)
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.fmean(times)


def main():
    with (
        tempfile.TemporaryDirectory() as os.environ["OBSERVATORY_DIR"],
        Collector() as quick,
        Collector(delay=0.2) as slow,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        bare = milliseconds_a_call(ours=False)
        print(f"A bare call takes {bare:.1f} ms.\n| Collector | Added to a call, ms |\n|---|---|")
        hangs = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for name, url in {"None": "", "Answers": quick.url, "Answers in 0.2 s": slow.url, "Hangs": hangs}.items():
            print(f"| {name} | {milliseconds_a_call(True, url) - bare:.0f} |", flush=True)


if __name__ == "__main__":
    main()

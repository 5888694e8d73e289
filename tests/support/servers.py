"""Real servers on loopback: Prometheus, the Pushgateway, and a receiver that decodes OTLP."""

import contextlib
import gzip
import http.server
import json
import socket
import subprocess
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.programs import program


def free_port(following=0):
    """With so many free ones after it."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe, contextlib.suppress(OSError, OverflowError):
            port = probe.getsockname()[1]
            for offset in range(following):
                socket.create_server(("127.0.0.1", port + 1 + offset)).close()
            return port


def get(url):
    with urllib.request.urlopen(url, timeout=5) as answer:
        return answer.read().decode()


def eventually(ask, seconds=40):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if answer := ask():
                return answer
        time.sleep(0.1)
    raise AssertionError(f"no answer within {seconds} s")


@contextlib.contextmanager
def _serving(command):
    address = f"127.0.0.1:{free_port()}"
    process = subprocess.Popen([*command, f"--web.listen-address={address}"], stderr=subprocess.DEVNULL)
    try:
        eventually(lambda: get(f"http://{address}/-/ready"))
        yield address
    finally:
        process.kill()
        process.wait()


def pushgateway():
    return _serving([program("prometheus-pushgateway", "pushgateway"), "--persistence.file="])


@contextlib.contextmanager
def prometheus(history=None, **targets):
    """Scrapes each `job=address`, and yields a function from PromQL to a list of (labels, value).

    `history` is lines of OpenMetrics with timestamps, which it starts with.
    """
    folder = Path(tempfile.mkdtemp())
    if history:
        (folder / "history").write_text("\n".join([*history, "# EOF\n"]))
        backfill = [program("promtool"), "tsdb", "create-blocks-from", "--max-block-duration=500h", "openmetrics"]
        subprocess.run([*backfill, folder / "history", folder / "data"], check=True, stdout=subprocess.DEVNULL)
    jobs = [
        {"job_name": job, "honor_labels": True, "static_configs": [{"targets": [address]}]}
        for job, address in targets.items()
    ]
    (folder / "config.yml").write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": jobs}))
    command = [program("prometheus"), f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
    with _serving([*command, "--enable-feature=exemplar-storage"]) as address:

        def query(expression, route="query", **parameters):
            asked = urllib.parse.urlencode({"query": expression, **parameters})
            answer = json.loads(get(f"http://{address}/api/v1/{route}?{asked}"))
            if route != "query":
                return answer["data"]
            return [(entry["metric"], float(entry["value"][1])) for entry in answer["data"]["result"]]

        yield query


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self, status=200, port=0, delay=0.0, answer=b""):
        super().__init__(("127.0.0.1", port), _Receiver)
        self.status, self.traces, self.metrics, self.headers = status, [], [], []
        self.pushes, self.delay, self.answer = [], delay, answer
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @property
    def spans(self):
        return [s for request in self.traces for r in request.resource_spans for x in r.scope_spans for s in x.spans]

    def last_points(self, name):
        metrics = [m for q in self.metrics for r in q.resource_metrics for x in r.scope_metrics for m in x.metrics]
        last = [metric for metric in metrics if metric.name == name][-1]
        return getattr(last, last.WhichOneof("data")).data_points


class _Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        body = gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body
        self.server.headers.append(self.headers)
        if self.path == "/v1/traces":
            self.server.traces.append(ExportTraceServiceRequest.FromString(body))
        elif self.path == "/v1/metrics":
            self.server.metrics.append(ExportMetricsServiceRequest.FromString(body))
        else:
            self.server.pushes.append(body)
        time.sleep(self.server.delay)
        self.send_response(status if isinstance(status := self.server.status, int) else next(status))
        self.send_header("content-length", str(len(self.server.answer)))
        self.end_headers()
        self.wfile.write(self.server.answer)

    do_PUT = do_POST

    def log_message(self, *args):
        pass

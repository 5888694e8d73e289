"""What a rank exports is bounded, and `rank_stride` thins it out."""

import os

from prometheus_client.parser import text_string_to_metric_families

from observatory.core import metrics
from tests.support.processes import DDP, on_ranks
from tests.support.servers import Collector
from tests.support.toys import Toy, rows, trained


class Inventive(Toy):
    """It returns a loss of a new name on every step."""

    def forward(self, x, labels):
        output = super().forward(x, labels)
        return output | {f"loss_{len(self.seen)}": output["loss"].detach()}


def job():
    trained(Inventive(), rows(400), **DDP)


def test_series_are_bounded_and_the_ranks_between_strides_export_the_core_alone(tmp_path):
    with Collector() as collector:
        os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OBSERVATORY_PROMETHEUS_TEXTFILE=str(tmp_path))
        os.environ["OBSERVATORY_RANK_STRIDE"] = "2"
        on_ranks(job)
    texts = [next(tmp_path.glob(f"observatory-*-rank{rank}.prom")).read_text() for rank in (0, 1)]
    detailed, core = ([s.name for f in text_string_to_metric_families(text) for s in f.samples] for text in texts)
    assert (detailed.count("observatory_loss"), len(detailed) < 250) == (1 + 64, True)
    assert {"observatory_samples_total"} < set(core) <= {metric.name for metric in metrics.CORE}
    ranks = {a.value.int_value for span in collector.spans for a in span.attributes if a.key == "observatory.rank"}
    assert ranks == {0}

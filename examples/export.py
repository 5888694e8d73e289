"""Exports a run to a Prometheus text file and to an OpenTelemetry provider of your own, and reads both back."""

import sys
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from small_job import small_trainer

import observatory

output_dir = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/export")
provider, spans = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(spans))

callback = observatory.ObservatoryCallback(prometheus_textfile=output_dir / "run.prom", tracer_provider=provider)
small_trainer(output_dir, callback).train()

for line in (output_dir / "run.prom").read_text().splitlines():
    if line.startswith(("observatory_optimizer_steps_total", "observatory_tokens_total")):
        print(line)
print("Spans:", ", ".join(sorted({span.name for span in spans.get_finished_spans()})))

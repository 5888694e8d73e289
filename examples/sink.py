"""A sink of your own, which prints each step as a line of CSV."""

import sys

from small_job import small_trainer

from observatory import Interval, ObservatoryCallback


class CsvSink:
    def write(self, events):
        for event in events:
            if isinstance(event, Interval) and event.kind == "step":
                print(f"{event.step},{event.loss:.3f},{event.tokens}")


output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/sink"
small_trainer(output_dir, ObservatoryCallback(sinks=[CsvSink()])).train()

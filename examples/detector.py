"""A detector of your own. Its findings go to the log, the record, the reports and the exporters."""

import sys

from small_job import small_trainer

from observatory import Finding, Interval, ObservatoryCallback


class LossTarget:
    def detect(self, event):
        if isinstance(event, Interval) and event.kind == "step" and event.step == 10 and event.loss > 4:
            return Finding(
                "loss-too-high", message=f"The loss is still {event.loss:.1f}.", advice="Raise learning_rate."
            )
        return None


output_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/detector"
small_trainer(output_dir, ObservatoryCallback(detectors=[LossTarget()])).train()

"""Takes the numbers that go through `Trainer.log`, such as trl's rewards, but not those that are measured anyway."""

import re
from collections.abc import Mapping
from typing import Any

from observatory.core.patching import Call
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import TrainerStage

_MEASURED = re.compile(
    r"loss|grad_norm|learning_rate|epoch|step|num_input_tokens_seen|total_flos"
    r"|train_(loss|runtime|(samples|steps|tokens)_per_second)|\w+_mem_[cg]pu(_\w+_delta)?"
)


class TrainerLogs(TrainerPlugin):
    title = "Reading Trainer's log"
    in_evaluation = True

    def on_attach(self) -> None:
        self._of_evaluation: dict[Any, object] = {}
        self.wrap(TrainerStage.LOG_CALLBACKS, self._log)

    def _log(self, call: Call, logs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """After the callbacks, which may add to it."""
        result = call(logs, *args, **kwargs)
        if isinstance(logs, Mapping):
            own = {name: value for name, value in logs.items() if not _MEASURED.fullmatch(str(name))}
            if self.steps.meter.aside and any(str(name).endswith("_runtime") for name in own):
                self._of_evaluation = own  # its metrics are about to be recorded as such
            else:
                self.steps.meter.own_numbers.log(own, is_lenient=True)
        return result

    def on_evaluation_end(self, metrics: dict[str, Any]) -> None:
        logs, self._of_evaluation = self._of_evaluation, {}
        others = {name: value for name, value in logs.items() if name not in metrics}
        self.steps.meter.own_numbers.log(others, is_lenient=True)

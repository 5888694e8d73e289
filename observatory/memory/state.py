"""What the plugins that recover tell the one that explains an error from which they could not."""

from dataclasses import dataclass

from observatory.memory.step_retry import StepRetry
from observatory.memory.update import Update


@dataclass
class StepRecovery:
    obstacle: str | None = "training had not begun"  # to any replay
    retry: StepRetry | None = None
    update: Update | None = None


@dataclass
class EvaluationRetry:
    obstacle: str | None = None

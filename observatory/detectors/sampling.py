"""Which steps become traces."""

import secrets

from observatory.core.events import Interval

_SLOW = 3.0  # times the usual step
_LEAST_SLOW = 0.02  # seconds. Any step can lose a few turns at the GIL to other threads.
_MEMORY = 0.05  # the newest step's weight in the usual


class TraceSampler:
    """Keeps every step up to a rate. Above it, keeps a sample, each slow step, and each step with a finding.

    The faster the steps, the fewer traces a second: they tell less, and take the GIL from a loop that needs all of it.
    """

    def __init__(self, per_second: float) -> None:
        self._rate = per_second
        self._burst = max(per_second, 1.0)
        self._allowance = self._burst
        self._usual: float | None = None

    def trace_id(self, step: Interval, has_finding: bool) -> int | None:
        """Not from the global `random`: that would shift the user's draws, and repeat with their seed."""
        return (secrets.randbits(128) or 1) if self.keeps(step, has_finding) else None

    def keeps(self, step: Interval, has_finding: bool) -> bool:
        duration = step.duration
        usual = self._usual or duration
        # Falling fast and rising slowly, so that a slow first step does not hide later ones.
        self._usual = (usual + duration) / 2 if duration < usual else usual + _MEMORY * (duration - usual)
        share = duration * self._rate
        self._allowance = min(self._allowance + share * min(share, 1), self._burst)
        if self._allowance >= 1:
            self._allowance -= 1
            return True
        return has_finding or step.skipped or duration > max(_SLOW * usual, _LEAST_SLOW)

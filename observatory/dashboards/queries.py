"""PromQL over the catalog's metrics, for the run and the ranks that a dashboard's variables choose."""

from collections.abc import Callable

from observatory.core import metrics as m
from observatory.core.metrics import Metric

CHOSEN = 'run=~"$run", rank=~"$rank"'
SILENT_AFTER = 180  # seconds: a heartbeat, an export and a scrape may each take up to a minute
_RATE_INTERVAL = "$__rate_interval"
_LONGER_WINDOW = "15m"


def of(metric: Metric, labels: str = "", suffix: str = "", chosen: str = CHOSEN) -> str:
    matchers = ", ".join(filter(None, (chosen, labels)))
    return f"{metric.name}{suffix}" + (f"{{{matchers}}}" if matchers else "")


def last(metric: Metric, labels: str = "") -> str:
    """Its last value in the dashboard's time range, also of a job that has exited."""
    return f"last_over_time({of(metric, labels)}[$__range])"


def by(operation: str, labels: str, query: str) -> str:
    return f"{operation} by ({labels}) ({query})"


def live(chosen: str = CHOSEN) -> str:
    """1 for each rank that is running. A Pushgateway or a text file goes on saying so of a job that has died."""
    return f"({of(m.RUNNING, chosen=chosen)} == 1 unless time() - {of(m.HEARTBEAT, chosen=chosen)} > {SILENT_AFTER})"


def progressing(chosen: str = CHOSEN) -> str:
    return f"({live(chosen)} unless {of(m.STALLED, chosen=chosen)} == 1)"


def rate(metric: Metric, window: str = _RATE_INTERVAL, chosen: str = CHOSEN) -> str:
    """A second of the run's own clock, which advances with the counter when a step ends.

    Prometheus' rate() would swing between 0 and a multiple of the truth where a step is longer than its window.
    """
    return _ratio(of(metric, chosen=chosen), of(m.WALL_SECONDS, chosen=chosen), metric.labels, window, chosen)


def mean(histogram: Metric) -> str:
    return _ratio(of(histogram, suffix="_sum"), of(histogram, suffix="_count"), (), _RATE_INTERVAL, CHOSEN)


def quantile(share: float, histogram: Metric) -> str:
    def over(window: str | None) -> str:
        buckets = of(histogram, suffix="_bucket")
        counts = f"rate({buckets}[{window}])" if window else buckets
        return f"histogram_quantile({share}, {by('sum', 'run, le', counts)}) >= 0"  # which drops NaN

    return _latest(over, _RATE_INTERVAL, f"on (run) {progressing()}")


def rose(series: str, window: str) -> str:
    """Also for a series that began or ended within the window, or at its edge, all of which increase() misses."""
    now, before = f"last_over_time({series}[{window}])", f"last_over_time({series}[5m] offset {window})"
    return f"(({now} > 0 unless {now} == {before}) or increase({series}[{window}]) > 0)"


def _ratio(counter: str, divisor: str, labels: tuple[str, ...], window: str, chosen: str) -> str:
    ignoring = f"ignoring ({', '.join(labels)}) " if labels else ""

    def over(window: str | None) -> str:
        above, below = (f"({x} - ({x} offset {window} or 0 * {x}))" if window else x for x in (counter, divisor))
        return f"{above} / {ignoring and f'{ignoring}group_left () '}({below} > 0) >= 0"

    return _latest(over, window, ignoring + progressing(chosen))


def _latest(over: Callable[[str | None], str], window: str, is_progressing: str) -> str:
    """Where no step ended in the window, a run that goes on is judged by a longer one, and then by all its steps."""
    return f"({over(window)} or (({over(_LONGER_WINDOW)} or {over(None)}) and {is_progressing}))"

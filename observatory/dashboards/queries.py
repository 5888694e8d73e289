"""PromQL over the catalog's metrics, for the run and the ranks that a dashboard's variables choose."""

from observatory.core.metrics import Metric

CHOSEN = 'run=~"$run", rank=~"$rank"'


def of(metric: Metric, labels: str = "", suffix: str = "") -> str:
    return f"{metric.name}{suffix}{{{', '.join(filter(None, (CHOSEN, labels)))}}}"


def rate(metric: Metric, labels: str = "", suffix: str = "") -> str:
    return f"rate({of(metric, labels, suffix)}[$__rate_interval])"


def by(operation: str, labels: str, query: str) -> str:
    return f"{operation} by ({labels}) ({query})"


def quantile(share: float, metric: Metric) -> str:
    return f"histogram_quantile({share}, {by('sum', 'run, le', rate(metric, suffix='_bucket'))})"


def rose(series: str, window: str) -> str:
    """Also for a series that is new, whose first value increase() would miss."""
    return f"(({series} > {series} offset {window}) or ({series} > 0 unless {series} offset {window}))"

"""What the panels show of slow, dead and old jobs: a week of our own metrics in a real Prometheus."""

import json
import time

import pytest

from observatory.core.events import Interval, Plan, Reading, RunEnd, RunInfo
from observatory.core.findings import finding
from observatory.detectors.measurements import Measurements
from observatory.sinks.prometheus import _Series
from tests.support import servers
from tests.support.cli import ROOT

HOUR, WEEK = 3600, 7 * 24 * 3600
NOW = int(time.time()) // HOUR * HOUR - HOUR
PLANNED, SAMPLES = 1000, 32
STEP_SECONDS = (5, 70, 1300)
FOUND_AT = [NOW - WEEK + 5000 + 14_407 * number for number in range(41)]


def board(name):
    return json.loads((ROOT / f"dashboards/grafana/{name}.json").read_text())


def scrapes(run, times, events_between, rank=0, dies=NOW, instance="a"):
    """After `dies` the values stay, as in a Pushgateway. Odd ranks export only the core metrics."""
    series, info = _Series(), RunInfo("id", run, "train", times[0], rank, rank, 2, "cpu", "fix", {})
    measurements = Measurements(core_only=rank % 2 == 1, clock=lambda: now)
    for now in times:
        if now <= dies:
            series.update(info, measurements.points(events_between(now - times.step, now)))
        for sample in (sample for family in series.collect() for sample in family.samples):
            labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
            yield f'{sample.name}{{{labels},instance="{instance}"}} {sample.value} {now}'


def training(began, seconds, until=NOW + 1, ends=False):
    """From `until` on it is stalled, or has ended."""

    def events_between(before, now):
        events = [Plan(1, PLANNED)] if now == began else []
        first, last = (max(min(moment, until) - began, 0) // seconds for moment in (before, now))
        for step in range(first + 1, last + 1):
            phases = {"data": 0.25 * seconds, "forward": 0.75 * seconds}
            events.append(Interval("step", step, 0.0, phases, samples=SAMPLES, waited={"forward": 0.1 * seconds}))
        return [*events, RunEnd(0.0, "finished") if ends and now >= until else Reading(0.0, stalled=now >= until)]

    return events_between


def found_at(moments):
    return lambda before, now: [finding("oom-recovered", 1, "", "") for at in moments if before < at <= now]


def history():
    began, over = NOW - HOUR, NOW - HOUR // 2
    for seconds in STEP_SECONDS:
        for rank in (0, 1):  # which are scraped at different moments
            start = began + 10 * rank
            yield from scrapes(f"every-{seconds}", range(start, NOW + 1, 15), training(start, seconds), rank)
    hour, half = range(began, NOW + 1, 60), range(began, over + 1, 60)
    yield from scrapes("killed", half, training(began, 60))
    yield from scrapes("killed-pushing", hour, training(began, 60), dies=over)
    yield from scrapes("finished", half, training(began, 60, over, ends=True))
    yield from scrapes("finished-pushing", hour, training(began, 60, over, ends=True), dies=over)
    yield from scrapes("hung", hour, training(began, 60, over))
    for run, until in (("moved", NOW + 1), ("moved-and-finished", NOW - 600)):
        yield from scrapes(run, hour, training(began, 60), dies=over)
        yield from scrapes(run, range(over, NOW + 1, 60), training(over, 60, until, ends=True), instance="b")
    yield from scrapes("restarted", range(began, over, 60), training(began, 20))
    yield from scrapes("restarted", range(over, NOW + 1, 60), training(over, 120))
    yield from scrapes("week", range(NOW - WEEK, NOW + 1, 120), found_at(FOUND_AT))
    yield from scrapes("brief", range(NOW - 3500, NOW - 3400, 15), found_at([NOW - 3450]))


@pytest.fixture(scope="module")
def prometheus():
    with servers.prometheus(history()) as query:
        yield query


def filled(expression, run, span, interval):
    variables = {"$run": run, "$rank": ".*", "$__range": f"{span}s", "$__interval": f"{interval}s"}
    for name, value in (variables | {"$__rate_interval": f"{max(interval + 15, 60)}s"}).items():
        expression = expression.replace(name, value)
    return expression


def over_time(prometheus, expression, run, span, interval):
    asked = filled(expression, run, span, interval)
    answer = prometheus(asked, "query_range", start=NOW - span, end=NOW, step=interval)["result"]
    return [(series["metric"], {at: float(value) for at, value in series["values"]}) for series in answer]


def panel(title, name="overview"):
    return next(panel for panel in board(name)["panels"] if panel["title"] == title)


def number(prometheus, title, run, name="overview"):
    """As Grafana reduces a stat's answer: to the last value that there is."""
    [target] = panel(title, name)["targets"]
    if target.get("instant"):
        values = [value for _, value in prometheus(filled(target["expr"], run, HOUR, 15), time=NOW)]
    else:
        values = [points[max(points)] for _, points in over_time(prometheus, target["expr"], run, HOUR, 15)]
    return values[0] if values else None


@pytest.mark.parametrize(
    ("run", "state"),
    [
        ("every-1300", "running"),
        ("moved", "running"),
        ("restarted", "running"),
        ("hung", "stalled"),
        ("killed", "silent"),
        ("killed-pushing", "silent"),
        ("finished", "ended"),
        ("finished-pushing", "ended"),
        ("moved-and-finished", "ended"),
    ],
)
def test_only_a_job_that_runs_is_green_and_has_time_left(prometheus, run, state):
    [mapping] = panel("State")["fieldConfig"]["defaults"]["mappings"]
    shown = mapping["options"][f"{number(prometheus, 'State', run):.0f}"]
    assert (shown["text"], shown["color"] == "green") == (state, state == "running")
    assert (number(prometheus, "Time left", run) is not None) == (state == "running")
    assert number(prometheus, "Progress", run) > 0


@pytest.mark.parametrize("seconds", STEP_SECONDS)
def test_the_time_left_is_right_however_long_a_step_is(prometheus, seconds):
    right = (PLANNED - HOUR // seconds) * seconds
    assert number(prometheus, "Time left", f"every-{seconds}") == pytest.approx(right, rel=0.01)
    assert number(prometheus, "Waiting", f"every-{seconds}", "ranks") == pytest.approx(0.1)


@pytest.mark.parametrize("seconds", STEP_SECONDS)
def test_a_rate_is_right_at_every_point_however_long_a_step_is(prometheus, seconds):
    def drawn(title, name="overview", target=0):
        lines = over_time(prometheus, panel(title, name)["targets"][target]["expr"], f"every-{seconds}", 1800, 15)
        assert all(len(points) == 121 for _, points in lines), "a line has gaps"
        return {labels.get("phase"): {round(value, 6) for value in points.values()} for labels, points in lines}

    assert drawn("Samples a second") == {None: {round(2 * SAMPLES / seconds, 6)}}
    assert drawn("Where the time goes") == {"data": {0.25}, "forward": {0.75}}
    assert drawn("Step time", "ranks") == drawn("Step time", target=2) == {None: {seconds}}
    assert all(seconds / 2 <= median <= 2 * seconds for median in drawn("Step time")[None])


@pytest.mark.parametrize("run", ["hung", "killed", "killed-pushing", "finished-pushing"])
def test_a_rate_ends_with_the_steps(prometheus, run):
    [(_, points)] = over_time(prometheus, panel("Samples a second")["targets"][0]["expr"], run, HOUR, 15)
    assert 0 <= max(points) - (NOW - HOUR // 2) <= 180


def test_a_rate_follows_a_restart(prometheus):
    [(_, points)] = over_time(prometheus, panel("Samples a second")["targets"][0]["expr"], "restarted", 1650, 15)
    assert list(points.values()) == pytest.approx([SAMPLES / 120] * 111)


@pytest.mark.parametrize(("span", "interval"), [(WEEK, 600), (WEEK, 1800), (24 * HOUR, 60), (12 * HOUR, 30)])
@pytest.mark.parametrize(("run", "moments"), [("week", FOUND_AT), ("brief", [NOW - 3450])])
def test_each_finding_is_annotated_once_at_any_zoom(prometheus, span, interval, run, moments):
    [annotation] = board("overview")["annotations"]["list"]
    [(_, points)] = over_time(prometheus, annotation["expr"], run, span, interval)
    due = [at for at in moments if at > NOW - span]
    assert len(points) == len(due)
    assert all(0 <= shown - at < interval + 120 for shown, at in zip(points, due, strict=True))

"""Panels as Grafana's JSON."""

import itertools
import string
from collections.abc import Iterator
from typing import Any

from observatory.core import metrics as m
from observatory.dashboards.panels import Panel, Rows
from observatory.dashboards.queries import by, of, rose

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID = 24
_TRACE_UID = "observatory-trace"
TRACE_URL = f"/d/{_TRACE_UID}?var-trace="


def dashboard(key: str, title: str, rows: Rows) -> dict[str, Any]:
    return {
        "uid": f"observatory-{key}",
        "title": f"Observatory / {title}",
        "tags": ["observatory"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "10s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [
            {
                "type": "dashboards",
                "title": "Observatory",
                "tags": ["observatory"],
                "includeVars": True,
                "keepTime": True,
            }
        ],
        "templating": {
            "list": [
                {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
                _variable("run", f"label_values({m.RUNNING.name}, run)"),
                _variable("rank", f'label_values({m.RUNNING.name}{{run=~"$run"}}, rank)'),
            ]
        },
        "annotations": {
            "list": [
                {
                    "name": "Findings",
                    "datasource": _SOURCE,
                    "enable": True,
                    "iconColor": "orange",
                    # It is evaluated once an interval, which grows with the time range.
                    "expr": by("max", "run, code, severity", rose(of(m.FINDINGS), "$__interval")),
                    "titleFormat": "{{code}}",
                    "textFormat": "{{run}}",
                    "tagKeys": "severity",
                }
            ]
        },
        "panels": [panel | {"id": number} for number, panel in enumerate(_laid_out(rows), 1)],
    }


def trace_dashboard() -> dict[str, Any]:
    """Where an exemplar leads. Grafana's own link opens Explore, which a Viewer may not use."""
    source = {"type": "tempo", "uid": "${tempo}"}
    return {
        "uid": _TRACE_UID,
        "title": "Observatory / Trace",
        "schemaVersion": 39,
        "editable": True,
        "templating": {
            "list": [
                {"type": "datasource", "name": "tempo", "label": "Data source", "query": "tempo"},
                {"type": "textbox", "name": "trace", "label": "Trace ID", "query": ""},
            ]
        },
        "panels": [
            {
                "id": 1,
                "type": "traces",
                "title": "Trace",
                "description": "One step, with its phases and findings.",
                "datasource": source,
                "gridPos": {"x": 0, "y": 0, "w": _GRID, "h": 20},
                "targets": [{"refId": "A", "datasource": source, "queryType": "traceql", "query": "${trace}"}],
            }
        ],
    }


def _variable(name: str, query: str) -> dict[str, Any]:
    return {
        "type": "query",
        "name": name,
        "label": name.capitalize(),
        "datasource": _SOURCE,
        "query": query,
        "refresh": 2,
        "sort": 3 if name == "rank" else 1,
        "multi": True,  # which also makes Grafana escape a run's name for the regular expression
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }


def _laid_out(rows: Rows) -> Iterator[dict[str, Any]]:
    top = 0
    for title, panels in rows.items():
        yield {
            "type": "row",
            "title": title,
            "collapsed": False,
            "gridPos": {"x": 0, "y": top, "w": _GRID, "h": 1},
            "panels": [],
        }
        across, height = (len(panels), 4) if panels[0].kind == "stat" else (3, 8)
        top, rest = top + 1, iter(panels)
        while line := list(itertools.islice(rest, across)):
            width = _GRID // len(line)
            for index, panel in enumerate(line):
                yield _panel(panel) | {"gridPos": {"x": index * width, "y": top, "w": width, "h": height}}
            top += height


def _panel(panel: Panel) -> dict[str, Any]:
    is_series = panel.kind == "timeseries"
    defaults: dict[str, Any] = {"unit": panel.unit}
    if is_series:
        stacking = {"mode": "normal" if panel.stacked else "none"}
        defaults["custom"] = {"fillOpacity": 60 if panel.stacked else 0, "showPoints": "never", "stacking": stacking}
        options = {
            "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
            "tooltip": {"mode": "multi"},
        }
    else:
        bad = [] if panel.bad_from is None else [{"color": "red", "value": panel.bad_from}]
        defaults["thresholds"] = {
            "mode": "absolute",
            "steps": [{"color": "green" if bad else "blue", "value": None}, *bad],
        }
        if panel.states:
            states = {str(value): {"text": text, "color": color} for value, (text, color) in panel.states.items()}
            defaults["mappings"] = [{"type": "value", "options": states}]
        else:  # "No data" would take the first colour, which is that of health
            nothing = {"match": "null", "result": {"text": "none", "color": "transparent"}}
            defaults["mappings"] = [{"type": "special", "options": nothing}]
        options = {"reduceOptions": {"calcs": ["lastNotNull"]}}
        options |= {"colorMode": "background"} if panel.kind == "stat" else {"orientation": "horizontal"}
    # One number is asked for at the end of the time range. Over the range, Grafana would keep a dead job's last.
    how = {"instant": not is_series, "range": is_series, "exemplar": panel.exemplars}
    return {
        "type": panel.kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": _SOURCE,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": options,
        "targets": [
            {"refId": letter, "datasource": _SOURCE, "expr": query, "legendFormat": legend} | how
            for letter, (legend, query) in zip(string.ascii_uppercase, panel.queries.items(), strict=False)
        ],
    }

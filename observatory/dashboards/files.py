"""All that `observatory dashboards` writes: dashboards, rules, provisioning and a compose file."""

import json
from typing import Any

import yaml

from observatory.dashboards import alerts, grafana
from observatory.dashboards.panels import DASHBOARDS

_LOOPBACK = "127.0.0.1"
_FIRST_PORT, _LOCAL_RANKS = 9464, 8
_HEADER = "# Written by `observatory dashboards`.\n"


def files() -> dict[str, str]:
    boards = {f"grafana/{key}.json": grafana.dashboard(key, title, rows) for (key, title), rows in DASHBOARDS.items()}
    boards["grafana/trace.json"] = grafana.trace_dashboard()
    settings = {
        "compose.yaml": _compose(),
        "prometheus/prometheus.yml": _prometheus(),
        "prometheus/alerts.yml": alerts.rules(),
        "provisioning/datasources/observatory.yml": _datasources(),
        "provisioning/dashboards/observatory.yml": {
            "apiVersion": 1,
            "providers": [
                {"name": "observatory", "folder": "Observatory", "type": "file", "options": {"path": "/dashboards"}}
            ],
        },
        "tempo.yaml": _tempo(),
    }
    written = {name: json.dumps(board, indent=1) + "\n" for name, board in boards.items()}
    return written | {
        name: _HEADER + yaml.safe_dump(body, sort_keys=False, width=110) for name, body in settings.items()
    }


def _compose() -> dict[str, Any]:
    """On the host's network, since a bridge cannot reach its 127.0.0.1. So each service binds loopback itself."""
    services = {
        "prometheus": {
            "image": "prom/prometheus:v3.5.0",
            "command": [
                "--config.file=/etc/prometheus/prometheus.yml",
                "--storage.tsdb.path=/prometheus",
                f"--web.listen-address={_LOOPBACK}:9090",
                "--enable-feature=exemplar-storage",
            ],
            "volumes": ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"],
        },
        "tempo": {
            "image": "grafana/tempo:2.8.2",
            "command": ["-config.file=/etc/tempo.yaml"],
            "volumes": ["./tempo.yaml:/etc/tempo.yaml:ro", "tempo:/var/tempo"],
        },
        "grafana": {
            "image": "grafana/grafana:12.1.0",
            "environment": {
                "GF_SERVER_HTTP_ADDR": _LOOPBACK,
                "GF_AUTH_ANONYMOUS_ENABLED": "true",
                "GF_ANALYTICS_REPORTING_ENABLED": "false",
                "GF_ANALYTICS_CHECK_FOR_UPDATES": "false",
                "GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES": "false",
                "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH": "/dashboards/overview.json",
            },
            "volumes": [
                "./provisioning:/etc/grafana/provisioning:ro",
                "./grafana:/dashboards:ro",
                "grafana:/var/lib/grafana",
            ],
        },
    }
    return {
        "name": "observatory",
        "services": {name: {"network_mode": "host", **service} for name, service in services.items()},  # type: ignore[dict-item]
        "volumes": {name: {} for name in services},
    }


def _prometheus() -> dict[str, Any]:
    targets = [f"{_LOOPBACK}:{_FIRST_PORT + rank}" for rank in range(_LOCAL_RANKS)]
    return {
        "global": {"scrape_interval": "5s", "evaluation_interval": "15s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "observatory", "static_configs": [{"targets": targets}]}],
    }


def _datasources() -> dict[str, Any]:
    # Provisioning takes a single $ for an environment variable.
    to_traces = [
        {"name": "trace_id", "url": grafana.TRACE_URL + "$${__value.raw}", "urlDisplayLabel": "Open the trace"}
    ]
    return {
        "apiVersion": 1,
        "datasources": [
            {
                "name": "Prometheus",
                "uid": "observatory-prometheus",
                "type": "prometheus",
                "access": "proxy",
                "url": f"http://{_LOOPBACK}:9090",
                "isDefault": True,
                "jsonData": {"timeInterval": "5s", "exemplarTraceIdDestinations": to_traces},
            },
            {
                "name": "Tempo",
                "uid": "observatory-tempo",
                "type": "tempo",
                "access": "proxy",
                "url": f"http://{_LOOPBACK}:3200",
            },
        ],
    }


def _tempo() -> dict[str, Any]:
    receivers = {"http": {"endpoint": f"{_LOOPBACK}:4318"}, "grpc": {"endpoint": f"{_LOOPBACK}:4317"}}
    return {
        "server": {"http_listen_address": _LOOPBACK, "http_listen_port": 3200, "grpc_listen_address": _LOOPBACK},
        "distributor": {"receivers": {"otlp": {"protocols": receivers}}},
        "ingester": {"lifecycler": {"address": _LOOPBACK}},
        "memberlist": {"bind_addr": [_LOOPBACK]},
        "storage": {
            "trace": {"backend": "local", "wal": {"path": "/var/tempo/wal"}, "local": {"path": "/var/tempo/blocks"}}
        },
        "usage_report": {"reporting_enabled": False},
    }

"""Grafana dashboards, alert rules and a compose file, generated from the metric catalog."""

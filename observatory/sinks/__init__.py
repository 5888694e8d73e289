"""Where events go: the record, Prometheus, OpenTelemetry and wandb."""

"""Pure functions from events to findings, metrics and summaries."""

"""Rows and labels that teach something else than was meant."""

from observatory.core.catalog.kind import Kind

FINDINGS: dict[str, Kind] = {}

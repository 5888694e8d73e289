"""Copies of the state that a step changes, so that it can be skipped or run again."""

"""Runs the plugins of a loop, and knows no framework."""

"""Wiring: runs, their background thread, and what happens to them at a fork, a signal and the exit."""

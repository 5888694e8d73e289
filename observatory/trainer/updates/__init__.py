"""The parts of UpdateGuardCallback."""

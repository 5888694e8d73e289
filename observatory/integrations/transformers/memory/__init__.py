"""The parts of MemoryGuardCallback and GcCallback."""

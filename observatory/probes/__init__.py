"""Readers of clocks, memory and devices. None of them waits for a device."""

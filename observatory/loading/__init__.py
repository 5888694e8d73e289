"""Loading, allocator warmup, device moves, and undoing a dispatch."""

"""Reports loads and device moves, and diagnoses the allocator warmup. The integrations put these wrappers in place."""

"""Lightning's Trainer, under either of its package names."""

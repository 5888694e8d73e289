"""The plugins that see that each update is real, and keep bad ones out of weights and checkpoints."""

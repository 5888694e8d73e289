"""Plain PyTorch: optimizer steps and device moves."""

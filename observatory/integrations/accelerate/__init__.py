"""accelerate's data loaders, dispatch and offload hooks."""

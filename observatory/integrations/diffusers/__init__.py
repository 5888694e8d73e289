"""watch(), and all that knows the internals of diffusers."""

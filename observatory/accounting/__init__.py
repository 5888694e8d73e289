"""Pure arithmetic of steps, passes and resume points."""

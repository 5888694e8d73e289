"""Getting a model to where it can train."""

"""The plugins that keep a run alive when memory runs short."""

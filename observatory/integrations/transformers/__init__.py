"""The Trainer callbacks, and all that knows the internals of Trainer."""

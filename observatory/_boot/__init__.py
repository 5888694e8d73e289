"""What `observatory run` puts on PYTHONPATH."""

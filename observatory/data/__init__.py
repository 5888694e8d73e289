"""Where in the data a run stands, and where it goes on after a checkpoint."""

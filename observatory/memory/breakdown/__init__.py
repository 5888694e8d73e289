"""What holds the memory when it runs out, and the settings with which a step would fit. Start with `plugin.py`."""

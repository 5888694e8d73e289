"""For a machine without orjson. Observatory reads records with it, and falls back on json for a line it refuses."""

from json import loads

__all__ = ["loads"]
